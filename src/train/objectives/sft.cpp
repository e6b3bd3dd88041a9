#include "train/objectives/sft.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "train/dealing.h"
#include "train/trainer.h"

namespace temper {
namespace {

double loss_of(const TokenPasses::LogProbs& log_probs) {
  return std::accumulate(log_probs.begin(), log_probs.end(), 0.0, std::minus());
}

// A later step with more tokens than all of these takes one more micro-batch.
constexpr int64_t kStepsSurveyed = 2000;

// Rows as a batch's items, in the order in which they share most.
struct SortedRows {
  SortedRows(const Rows& given, Task task, std::optional<int64_t> long_rope_from = {})
      : order(prefix_order(given, long_rope_from)),
        rows(select(given, order.rows)),
        batch{.task = task,
              .tokens = lengths_of(rows),
              .shared = order.shared,
              .targets = count(rows).targets} {}

  PrefixOrder order;
  Rows rows;
  Batch batch;
};

Batch::Capacity capacity_of(const Plan& plan) {
  return {plan.micro_batch_tokens, plan.micro_batch_rows, plan.path_tokens};
}

// Widens `workload` to cover each rank's share of a step.
void survey(const Rows& step, int ranks, Workload& workload) {
  const Batch batch = SortedRows(step, workload.task).batch;
  Workload::Trees& trees = workload.trees;
  for (const Items& share : shares_of(batch, ranks)) {
    int64_t tokens = 0;
    for (size_t i = 0; i < share.size(); ++i) {
      const int64_t own = batch.tokens[share[i]];
      const int64_t shared = i == 0 ? 0 : shared_between(batch, share[i - 1], share[i]);
      tokens += own;
      trees.saved_tokens += shared;
      trees.pairs += static_cast<double>(own * own - shared * shared) / 2;
    }
    trees.row_tokens += tokens;
    trees.most_tokens = std::max(trees.most_tokens, tree_tokens(batch, share));
    workload.most_tokens = std::max(workload.most_tokens, tokens);
  }
}

}  // namespace

SftObjective::SftObjective(Decoder& model, const Plan& plan, Rows train, Rows held_out)
    : passes_(model, plan),
      capacity_(capacity_of(plan)),
      train_(std::move(train)),
      held_out_(std::move(held_out)) {}

void SftObjective::dry_run() const {
  for (const TokenBatch& batch : passes_.extremes(Task::kTrain)) passes_.train(batch, 1);
  for (const TokenBatch& batch : passes_.extremes(Task::kEvaluate)) passes_.evaluate(batch);
}

Batch SftObjective::batch(Task task, const Items& items, Random& random) {
  return batch_of(select(task == Task::kTrain ? train_ : held_out_, items), task, random.next());
}

Batch SftObjective::batch_of(const Rows& rows, Task task, uint64_t dropout_seed) const {
  const SortedRows sorted(rows, task, passes_.long_rope_from());
  Batch batch = sorted.batch;
  batch.packing = capacity_;
  batch.run = [=, this, rows = sorted.rows, scale = 1 / static_cast<float>(batch.targets)](const Items& items,
                                                                                           Metrics& metrics) {
    const bool trains = task == Task::kTrain;
    TokenBatch packed =
        passes_.pack(select(rows, items), trains ? std::optional(dropout_seed) : std::nullopt);
    metrics.computed_tokens += packed.size();
    if (!trains) return loss_of(passes_.evaluate(packed));
    return loss_of(passes_.train(std::move(packed), scale));
  };
  return batch;
}

Workload workload_of(const Rows& rows, Task task) {
  const RowCounts counts = count(rows);
  Workload workload{task, counts.longest, counts.shortest, std::ssize(rows)};
  survey(rows, 1, workload);
  return workload;
}

Workload workload_of(const Rows& rows, StepOrder order, int64_t steps, int ranks) {
  const RowCounts counts = count(rows);
  Workload workload{Task::kTrain, counts.longest, counts.shortest, order.batch_size()};
  for (int64_t step = 1; step <= std::min(steps, kStepsSurveyed); ++step)
    survey(select(rows, order.items_of_step(step)), ranks, workload);
  return workload;
}

Plan plan_sft(Backend& backend, const ModelSpec& model, const Workload& workload,
              const PlanOptions& options) {
  return make_plan(backend, model, workload, options,
                   [](Decoder& decoder, const Plan& plan, MemoryMeter& meter) {
                     SftObjective objective(decoder, plan);
                     const Trainer trainer(decoder.adapter().trainables(), objective, plan);
                     meter.book(MemoryUse::kOptimizer);
                   });
}

Loss evaluate(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options,
              std::vector<int32_t>* likeliest) {
  std::vector<int32_t> found;  // in one micro-batch
  std::vector<int32_t>* wanted = likeliest != nullptr ? &found : nullptr;
  const auto prepared = [&](Decoder& decoder, const Plan& plan) {
    TokenPasses passes(decoder, plan);
    backend.prepare([&] {
      for (const TokenBatch& batch : passes.extremes(Task::kEvaluate)) passes.evaluate(batch, wanted);
    });
    return passes;
  };
  const Plan plan =
      make_plan(backend, model, workload_of(rows, Task::kEvaluate), options,
                [&](Decoder& decoder, const Plan& tried, MemoryMeter&) { prepared(decoder, tried); });
  inform("Plan: {}", describe(plan));
  const auto decoder = load_model(backend, model, plan, Task::kEvaluate);
  const TokenPasses passes = prepared(*decoder, plan);

  std::vector<int64_t> starts{0};  // of each row's targets
  for (const Example* row : rows) starts.push_back(starts.back() + targets_of(*row));
  if (likeliest != nullptr) likeliest->resize(starts.back());
  SortedRows sorted(rows, Task::kEvaluate, passes.long_rope_from());
  Batch& batch = sorted.batch;
  batch.packing = capacity_of(plan);
  batch.run = [&](const Items& items, Metrics&) {
    const double sum = loss_of(passes.evaluate(passes.pack(select(sorted.rows, items)), wanted));
    for (size_t i = 0, next = 0; likeliest != nullptr && i < items.size(); ++i) {
      const int64_t row = sorted.order.rows[items[i]];
      for (int64_t at = starts[row]; at < starts[row + 1]; ++at) (*likeliest)[at] = found[next++];
    }
    return sum;
  };
  Loss loss = run_batch(batch);
  if (!std::isfinite(loss.sum))
    fail("the loss is not finite: the model's weights or its adapter are damaged");
  return loss;
}

}  // namespace temper
