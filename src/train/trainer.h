#pragma once

#include "train/optimizer.h"

namespace temper {

// Trains a language model's adapter, which must have been attached for that. Construction takes the plan's
// memory and compiles the kernels: steps do neither.
class Trainer : public Optimizer {
 public:
  Trainer(Decoder& model, const Plan& plan, const OptimizerOptions& optimizer = {},
          Ranks& ranks = Ranks::alone());

  StepResult step(const Rows& rows, double learning_rate, uint64_t dropout_seed = 0);
  const LossPasses& passes() const { return passes_; }
  Loss evaluate(const Rows& rows) const { return passes_.run(rows, Task::kEvaluate); }

 private:
  LossPasses passes_;
};

// The spec has the adapter to be trained. The workload covers any rows that will be evaluated.
Plan plan_training(Backend& backend, const ModelSpec& model, const Workload& workload,
                   const PlanOptions& options);

}  // namespace temper
