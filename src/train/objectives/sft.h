#pragma once

#include "plan/planner.h"
#include "train/objective.h"
#include "train/schedule.h"
#include "train/token_passes.h"

namespace temper {

// Supervised fine-tuning: the negative log-likelihood of the rows' targets, in nats. An item is a row, and
// every target weighs the same, however the rows fall into micro-batches.
class SftObjective final : public Objective {
 public:
  SftObjective(Decoder& model, const Plan& plan, Rows train = {}, Rows held_out = {});

  void dry_run() const override;
  Batch batch(Task task, const Items& items, Random& random) override;
  // The same for any rows.
  Batch batch_of(const Rows& rows, Task task, uint64_t dropout_seed = 0) const;

 private:
  TokenPasses passes_;
  Batch::Capacity capacity_;
  Rows train_, held_out_;
};

// All these rows at once.
Workload workload_of(const Rows& rows, Task task);
// A rank's share of each of the first `steps` steps, or of the first few thousand.
Workload workload_of(const Rows& rows, StepOrder order, int64_t steps, int ranks);

// The spec has the adapter to be trained. The workload covers any rows that will be evaluated.
Plan plan_sft(Backend& backend, const ModelSpec& model, const Workload& workload, const PlanOptions& options);

// Plans, loads the model, and finds the loss of `rows`. `likeliest`, if given, receives the token with the
// largest logit at each target's place, row after row.
Loss evaluate(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options,
              std::vector<int32_t>* likeliest = nullptr);

}  // namespace temper
