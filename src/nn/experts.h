#pragma once

#include "nn/linear.h"

namespace temper::nn {

// A mixture of gated MLPs. The layers must outlive the tape.
struct Experts {
  const Linear& router;  // the experts' logits and, as a second projection, that of a shared expert's gate
  const Linear& gate_up;
  const Linear& down;
  Tensor scales;  // as in ops::Route
  int64_t used = 0;
  bool renormalize = true;
  ops::Activation activation = ops::Activation::kSilu;
};

// What a mixture is given.
struct MixtureInputs {
  Var x;
  Var logits;  // the router's, in f32
  Var shared;  // the shared expert's result, if there is one
  Var addend;  // optional
};

// The weighted sum of each token's experts. The backward step keeps gate_up's output for each route, and
// nothing else of that size.
Var mix_experts(Tape& tape, const Experts& experts, const MixtureInputs& inputs,
                Result result = Result::kWanted);

// The same for generation, with no backward step. With a `norm_weight`, x is normalised first.
Tensor project_experts(Tape& tape, const Experts& experts, MixtureInputs inputs, const Tensor& norm_weight,
                       float epsilon);

}  // namespace temper::nn
