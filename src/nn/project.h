#pragma once

#include "nn/linear.h"

namespace temper::nn {

// The steps before and after a linear layer, all optional, as ops::Project defines them.
struct Fusions {
  Tensor norm_weight;
  float epsilon = 0;
  Tensor addend;
  std::optional<ops::Activation> gate;
  Tensor out;  // the result's place, which may be f32 if there is no gate
};

// A linear layer for generation, with no backward step: one fused op where rows are few, and otherwise the
// ops of linear().
Tensor project(Tape& tape, const Linear& layer, const Tensor& x, Fusions fusions);

}  // namespace temper::nn
