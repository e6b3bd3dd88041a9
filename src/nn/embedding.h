#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// An embedding or an output head, [entries, width], which a tuning may replace whole.
struct Table {
  std::string name;  // the module's path in the checkpoint
  int64_t entries = 0;
  int64_t width = 0;
  Tensor weight;  // frozen; empty if the model keeps it on the host
  Parameter replacement;

  Parameter in_use() const { return replacement.working ? replacement : Parameter{.working = weight}; }
};

// table[index], where the table is an activation.
Var gather_rows(Tape& tape, const Var& table, const Tensor& index);

// scale * table[index]. The table is frozen unless it has a gradient.
Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale);

}  // namespace temper::nn
