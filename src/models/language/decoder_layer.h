#pragma once

#include <array>
#include <string>
#include <vector>

#include "models/layer_weights.h"
#include "nn/attention.h"

namespace temper {

struct DecoderLayer : WeightBlock {
  Tensor attention_norm, mlp_norm;
  Tensor q_norm, k_norm, attention_output_norm, mlp_output_norm;  // in some families
  nn::QkvColumns columns;                                         // of qkv's output
  nn::Linear qkv, attention_out, gate_up, down;

  std::array<nn::Linear*, 4> linears() { return {&qkv, &attention_out, &gate_up, &down}; }
};

// A TensorLoader for a decoder.
struct WeightLoader {
  Backend& backend;
  Weights& weights;
  const DecoderConfig& config;
  const Placement& placement;

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) const;
  Tensor norm(const Module& module) const;  // empty if the family lacks it
  DecoderLayer layer(int64_t index) const;
};

}  // namespace temper
