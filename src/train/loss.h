#pragma once

#include "data/packing.h"
#include "plan/planner.h"

namespace temper {

struct Loss {
  double sum = 0;  // negative log-likelihood, in nats
  int64_t targets = 0;

  double mean() const { return sum / static_cast<double>(targets); }
};

// Takes rows through a model in micro-batches, as a plan says.
class LossPasses {
 public:
  LossPasses(Decoder& model, const Plan& plan);

  // The loss over all rows' targets. Task::kTrain also adds the gradient of its mean to the adapter's
  // gradients: every target weighs the same, however the rows fall into micro-batches. An evaluation that is
  // interrupted (base/interrupt.h) stops, with no targets.
  Loss run(const Rows& rows, Task task) const;

  // Does what run() does for its largest and its smallest micro-batch, for Backend::prepare.
  void rehearse(Task task) const;

 private:
  double run_batch(TokenBatch batch, Task task, float gradient_scale) const;

  const Decoder& model_;
  Plan plan_;
  PassOptions options_;
};

// All these rows at once.
Workload workload_of(const Rows& rows, Task task);

// Plans, loads the model and runs an evaluation.
Loss evaluate(Backend& backend, const Blueprint& model, const Rows& rows, const PlanOptions& options);

}  // namespace temper
