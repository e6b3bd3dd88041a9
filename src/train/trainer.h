#pragma once

#include "train/loss.h"

namespace temper {

struct OptimizerOptions {
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 for no clipping
};

struct StepResult {
  Loss loss;
  double grad_norm = 0;  // before clipping. If it is not finite, the step changed nothing
  int64_t tokens = 0;
  double seconds = 0;

  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
};

// AdamW on a model's adapter, which must have been attached for training. Construction takes the plan's
// memory and compiles the kernels: steps do neither.
class Trainer {
 public:
  Trainer(Decoder& model, const Plan& plan, const OptimizerOptions& optimizer = {});

  StepResult step(const Rows& rows, double learning_rate);
  const LossPasses& passes() const { return passes_; }
  Loss evaluate(const Rows& rows) const { return passes_.run(rows, Task::kEvaluate); }

  // The optimiser, for checkpoints: its tensors, and how many steps have changed them.
  const ops::AdamW& optimizer() const { return update_; }
  void set_steps_applied(int64_t steps) { update_.step = steps + 1; }

 private:
  double apply_gradients(double learning_rate);

  Backend& backend_;
  LossPasses passes_;
  ops::AdamW update_;
};

// The blueprint has the adapter to be trained. The workload covers any rows that will be evaluated.
Plan plan_training(Backend& backend, const Blueprint& model, const Workload& workload,
                   const PlanOptions& options);

}  // namespace temper
