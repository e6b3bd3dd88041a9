#pragma once

#include "models/block.h"

namespace temper {

struct GatedMlpOptions {
  Module norm;
  Module output_norm;           // optional
  std::vector<Module> gate_up;  // two projections, or one that gives the gate first
  Module down;
  ops::Activation activation = ops::Activation::kSilu;
  float epsilon = 0;
  bool always_add_in_product = false;  // as in PreNorm
};

// SwiGLU or GeGLU: down(activation(gate(x)) * up(x)).
std::shared_ptr<const Block> gated_mlp_block(const GatedMlpOptions& options);

}  // namespace temper
