#pragma once

#include "models/block.h"

// Gemma 4's per-layer inputs. Each token has a vector for each layer, and these lie side by side in a stream
// of their own, which starts as the token's row of a table.
namespace temper {

constexpr size_t kPerLayerStream = 1;

// Adds to that stream the embeddings' projection, with each layer's part normalised.
std::shared_ptr<const Block> per_layer_start_block(const Module& projection, const Module& norm,
                                                   float epsilon);

struct PerLayerInputOptions {
  Module gate, out, norm;
  int64_t layer = 0;
  ops::Activation activation = ops::Activation::kSilu;
  float epsilon = 0;
};

// x + norm(out(activation(gate(x)) * the layer's input)).
std::shared_ptr<const Block> per_layer_input_block(const PerLayerInputOptions& options);

// Multiplies the residual stream by a stored number.
std::shared_ptr<const Block> layer_scale_block(const Module& scalar);

}  // namespace temper
