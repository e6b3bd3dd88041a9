#pragma once

#include "models/block.h"

namespace temper {

struct GatedDeltaNetOptions {
  Module norm;
  Module qkv, z, b, a;    // projections, of heads.qkv_width(), value_width() and twice value_heads outputs
  Module conv;            // [qkv_width * taps], without a bias
  Module a_log, dt_bias;  // [value_heads]
  Module head_norm;       // [value_size]
  Module out;
  ops::DeltaHeads heads;
  float epsilon = 0;  // of both norms
};

// Qwen3.5's linear attention, whose state is the convolution's last inputs and a matrix for each value head.
// Sizes that the ops cannot take are an Error.
std::shared_ptr<const Block> gated_delta_net_block(const GatedDeltaNetOptions& options);

}  // namespace temper
