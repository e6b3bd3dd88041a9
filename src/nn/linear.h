#pragma once

#include <optional>
#include <string>
#include <vector>

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// The update scale * B A. The rank is padded with zeros to a multiple of kRowAlignment, and they stay zero.
struct Lora {
  int64_t first = 0;  // its first row among the stacked A matrices
  Parameter b;        // [out, padded rank]
};

struct Projection {
  std::string name;  // the module's path in the checkpoint: "model.layers.0.self_attn.q_proj"
  Tensor weight;     // frozen, [out, in]
  std::optional<Lora> lora;
};

// Projections of the same input. Their LoRA A matrices are stacked, so that the input is read once for all.
struct Linear {
  std::vector<Projection> projections;
  Parameter stacked_a;  // empty if no projection has LoRA
  float scale = 0;

  Parameter a_of(const Lora& lora) const { return stacked_a.slice_rows(lora.first, lora.b.value.cols); }
};

// An output for each projection. `layer` must outlive the tape.
std::vector<Var> linear(Tape& tape, const Linear& layer, const Var& x);

}  // namespace temper::nn
