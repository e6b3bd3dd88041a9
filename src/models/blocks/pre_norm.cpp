#include "models/blocks/pre_norm.h"

#include "nn/functional.h"
#include "nn/linear.h"

namespace temper {

void PreNorm::train(nn::Tape& tape, const BlockWeights& weights, Residual& x, nn::Result result,
                    const Branch& branch) const {
  const nn::Normed normed = x.rms_norm(tape, weights[input].weight, epsilon, !for_experts);
  x = {};
  if (const Tensor& output_norm = weights[output].weight) {
    // This norm's backward step reads the branch.
    x = {branch(normed.out, {}, nn::Result::kWanted), normed.sum, 1, {output_norm, epsilon}};
  } else if (always_add_in_product || tape.backend().has_matmul_library()) {
    x = {branch(normed.out, normed.sum, result)};  // a library's product adds more cheaply than the next norm
  } else {
    x = {branch(normed.out, {}, result), normed.sum};
  }
}

Tensor PreNorm::project_in(nn::Tape& tape, const BlockWeights& weights, LinearId first, Residual& x,
                           std::optional<ops::Activation> gate) const {
  x = {x.sum(tape)};
  return nn::project(tape, weights[first], x.branch.value,
                     {.norm_weight = weights[input].weight, .epsilon = epsilon, .gate = gate});
}

void PreNorm::project_out(nn::Tape& tape, const BlockWeights& weights, LinearId last, const Tensor& hidden,
                          Residual& x) const {
  const Tensor& output_norm = weights[output].weight;
  const nn::Var y{
      nn::project(tape, weights[last], hidden, {.addend = output_norm ? Tensor() : x.branch.value})};
  x = {output_norm ? nn::rms_norm_plus(tape, y, {output_norm, epsilon}, x.branch) : y};
}

}  // namespace temper
