#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// What is asked of the output head. Each tensor is [1, n], with a value for each row of the hidden states.
struct Targets {
  Tensor labels;           // i32
  Tensor losses;           // f32: receives -log p(label)
  Tensor gradient_scales;  // optional, f32: each loss's weight in the gradient, if that is known in advance
  Tensor likeliest;        // optional, i32: receives the token with the largest logit
  int64_t chunk = 0;       // rows whose logits exist at one time
};

struct TokenLogProbs {
  Tensor negated;
  // On a recording tape that had no scales in advance: the caller puts them here before Tape::backward().
  std::shared_ptr<std::vector<float>> gradient_scales;

  std::vector<float> read(Backend& backend) const;
};

// Each label's log-probability under the logits cap(hidden head^T), which are never all in memory. The
// backward pass finds the gradient of -sum(gradient_scales * log-probabilities).
//
// A row's gradient is found while its logits exist. It is linear in the row's scale, so a scale that comes
// later only multiplies it. A head that is trained sums over the rows, and then finds its logits twice.
TokenLogProbs token_log_probs(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                              Targets targets);

}  // namespace temper::nn
