#pragma once

#include <functional>

#include "models/block.h"

namespace temper {

// The frame of a pre-norm block: x + output_norm(branch(input_norm(x))), with RMS norms.
struct PreNorm {
  // Gives the branch for a normed input, plus `addend` if that has a value.
  using Branch = std::function<nn::Var(const nn::Var& normed, const nn::Var& addend, nn::Result result)>;

  NormId input{};
  NormId output{};  // which only some families have
  float epsilon = 0;
  bool always_add_in_product = false;  // so that the sum is rounded once on every backend
  bool for_experts = false;            // which take no input in FP8

  void train(nn::Tape& tape, const BlockWeights& weights, Residual& x, nn::Result result,
             const Branch& branch) const;

  // In decoding, the input's norm is fused into the branch's first product and the sum into its last.
  Tensor project_in(nn::Tape& tape, const BlockWeights& weights, LinearId first, Residual& x,
                    std::optional<ops::Activation> gate = {}) const;
  void project_out(nn::Tape& tape, const BlockWeights& weights, LinearId last, const Tensor& hidden,
                   Residual& x) const;
};

}  // namespace temper
