#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// table[index], where the table is an activation.
Var gather_rows(Tape& tape, const Var& table, const Tensor& index);

// scale * table[index]. The table is frozen unless it has a gradient.
Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale);

}  // namespace temper::nn
