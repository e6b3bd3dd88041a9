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

// AdamW on a model's adapter, which must have been attached for training. Construction plans the memory and
// compiles the kernels: steps do neither.
class Trainer {
 public:
  Trainer(Decoder& model, const Workload& workload, const PlanOptions& plan,
          const OptimizerOptions& optimizer);

  const Plan& plan() const { return plan_; }

  StepResult step(const Rows& rows, double learning_rate);
  Loss evaluate(const Rows& rows) const { return run_rows(model_, plan_, rows, Pass::kEvaluate); }

 private:
  double apply_gradients(double learning_rate);

  Decoder& model_;
  ops::AdamW update_;
  Plan plan_;
};

}  // namespace temper
