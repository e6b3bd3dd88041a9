#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "models/decoder_config.h"
#include "models/weights.h"
#include "nn/linear.h"

namespace temper {

// A projection's path in the checkpoint, and its weight's shape.
struct ProjectionShape {
  std::string name;
  int64_t out = 0;
  int64_t in = 0;
};

// Those of a layer, in the order and grouping of DecoderLayer::linears().
std::array<std::vector<ProjectionShape>, 4> projection_shapes(const DecoderConfig& config, int64_t layer);

// How frozen weights are kept, and where.
struct Placement {
  std::optional<DType> quantize;  // for the projections that are stored as floats
  int64_t lora_rank = 0;          // of the adapter to come, which is fastest if the weights leave room for it
  bool embedding_on_host = false;
  // The first layers wait on the host until they are needed, or in their files where the backend maps
  // weights.
  int64_t streamed_layers = 0;
  // Quantised weights are decoded once for a product of many rows, rather than inside it for each block of
  // rows. That is faster, but takes room for the largest matrix. With a library for products, it always
  // happens.
  bool decode_ahead = false;
};

struct DecoderLayer {
  Tensor attention_norm, mlp_norm;
  nn::Linear qkv, attention_out, gate_up, down;
  // The projections' weights lie in one block of bytes, so that they move together and a driver rounds up
  // only once. Those that the backend maps are apart.
  Tensor block;
  std::vector<HostTensor> mapped;
  int64_t mapped_bytes = 0;

  std::array<nn::Linear*, 4> linears() { return {&qkv, &attention_out, &gate_up, &down}; }
  // The same layer, with its weights in a copy of its block.
  DecoderLayer moved_to(const Tensor& copy) const;
};

// Takes tensors one at a time from a checkpoint to a backend. While that is only measuring, it reads none.
struct WeightLoader {
  Backend& backend;
  Weights& weights;
  const DecoderConfig& config;
  const Placement& placement;

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) const;
  Tensor norm(const std::string& module) const;
  DecoderLayer layer(int64_t index) const;
};

}  // namespace temper
