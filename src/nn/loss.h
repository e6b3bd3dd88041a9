#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// What is asked of the output head. The tensors have a value for each row.
struct Targets {
  Tensor labels;
  Tensor gradient_scales;
  Tensor losses;      // the result
  int64_t chunk = 0;  // rows whose logits exist at one time
  Tensor likeliest;   // optional, i32: receives the token with the largest logit
};

// Finds each row's loss for the logits `cap(hidden head^T)`. The gradient of sum(gradient_scales * losses) is
// found on the way, so the tape is ready for backward().
void cross_entropy_of_head(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                           const Targets& targets);

}  // namespace temper::nn
