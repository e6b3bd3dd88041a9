#pragma once

#include "data/text/packing.h"
#include "plan/planner.h"
#include "ranks/ranks.h"

namespace temper {

struct Loss {
  double sum = 0;  // negative log-likelihood, in nats
  int64_t targets = 0;
  std::vector<int32_t> likeliest;  // if wanted: the token at each target's place, row after row

  double mean() const { return sum / static_cast<double>(targets); }
};

// Whether the likeliest tokens are found as well, which takes a single rank.
enum class Likeliest { kNotWanted, kWanted };

// Takes rows through a model in micro-batches, as a plan says.
class LossPasses {
 public:
  LossPasses(Decoder& model, const Plan& plan, Ranks& ranks = Ranks::alone(),
             Likeliest likeliest = Likeliest::kNotWanted);

  // The loss over all rows' targets. Task::kTrain also adds the gradient of its mean to the adapter's
  // gradients: every target weighs the same, however the rows fall into micro-batches. An evaluation that is
  // interrupted (base/interrupt.h) stops, with no targets. What an adapter drops in training depends only on
  // `dropout_seed`, a row's place in `rows` and a token's in its row.
  //
  // Several ranks give the same rows, and each takes its share. The loss is of all rows, but the gradients
  // are only of that share.
  Loss run(const Rows& rows, Task task, uint64_t dropout_seed = 0) const;

  // Does what run() does for its largest and its smallest micro-batch, for Backend::prepare.
  void dry_run(Task task) const;

 private:
  bool drops(Task task) const { return task == Task::kTrain && model_.adapter().has_dropout(); }
  Loss run_batch(TokenBatch batch, Task task, float gradient_scale) const;

  const Decoder& model_;
  Ranks& ranks_;
  Plan plan_;
  RowBounds bounds_;
  Recomputation recomputation_;
  Likeliest likeliest_;
};

// All these rows at once.
Workload workload_of(const Rows& rows, Task task);

// Plans, loads the model and runs an evaluation.
Loss evaluate(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options,
              Likeliest likeliest = Likeliest::kNotWanted);

}  // namespace temper
