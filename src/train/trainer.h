#pragma once

#include "train/gradient_sum.h"
#include "train/objective.h"
#include "train/optimizer.h"

namespace temper {

struct StepResult {
  Loss loss;
  double grad_norm = 0;  // before clipping. If it is not finite, the step changed nothing
  int64_t tokens = 0;    // every item's own, shared or not
  double seconds = 0;
  double exchange_seconds = 0;  // the part of `seconds` spent waiting for the ranks' summed gradients

  int64_t computed_tokens() const {
    return loss.metrics.computed_tokens > 0 ? loss.metrics.computed_tokens : tokens;
  }
  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
};

// Runs this rank's share of a batch, with gradient accumulation. The loss is of all ranks, but the gradients
// are only this one's. An evaluation that is interrupted (base/interrupt.h) stops, with no targets.
Loss run_batch(const Batch& batch, Ranks& ranks = Ranks::alone());

// Trains any parameters for any objective; the two must outlive it. Ranks each hold all the parameters, and
// apply the sum of their gradients. Construction takes the memory and compiles the kernels: steps do neither.
class Trainer {
 public:
  Trainer(const Trainables& trainables, Objective& objective, const Plan& plan,
          const OptimizerOptions& options = {}, Ranks& ranks = Ranks::alone(),
          Communicator* communicator = nullptr);

  StepResult step(const Items& items, Random random, double learning_rate);
  StepResult step(const Batch& batch, double learning_rate);
  // Over the objective's first `count` held-out items. With no targets if it is interrupted.
  Loss evaluate(int64_t count, int64_t batch_size);

  Optimizer& optimizer() { return optimizer_; }

 private:
  Objective& objective_;
  Ranks& ranks_;
  Optimizer optimizer_;
  GradientSum gradient_sum_;
};

}  // namespace temper
