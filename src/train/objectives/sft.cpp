#include "train/objectives/sft.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "train/trainer.h"

namespace temper {
namespace {

double loss_of(const TokenPasses::LogProbs& log_probs) {
  return std::accumulate(log_probs.begin(), log_probs.end(), 0.0, std::minus());
}

Batch rows_as_items(const Rows& rows, Task task, Batch::Capacity capacity) {
  return {task, lengths_of(rows), count(rows).targets, capacity};
}

}  // namespace

SftObjective::SftObjective(Decoder& model, const Plan& plan, Rows train, Rows held_out)
    : passes_(model, plan),
      capacity_{plan.micro_batch_tokens, plan.micro_batch_rows},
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
  Batch batch = rows_as_items(rows, task, capacity_);
  batch.run = [=, this, scale = 1 / static_cast<float>(batch.targets)](const Items& items, Metrics&) {
    const Rows own = select(rows, items);
    return loss_of(task == Task::kTrain
                       ? passes_.train(passes_.pack_for_training(own, items, dropout_seed), scale)
                       : passes_.evaluate(pack(own)));
  };
  return batch;
}

Workload workload_of(const Rows& rows, Task task) {
  const RowCounts counts = count(rows);
  return {task, counts.longest, counts.shortest, std::ssize(rows), counts.tokens};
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
  Batch batch = rows_as_items(rows, Task::kEvaluate, {plan.micro_batch_tokens, plan.micro_batch_rows});
  batch.run = [&](const Items& items, Metrics&) {
    const double sum = loss_of(passes.evaluate(pack(select(rows, items)), wanted));
    for (size_t i = 0, next = 0; likeliest != nullptr && i < items.size(); ++i) {
      for (int64_t at = starts[items[i]]; at < starts[items[i] + 1]; ++at) (*likeliest)[at] = found[next++];
    }
    return sum;
  };
  Loss loss = run_batch(batch);
  if (!std::isfinite(loss.sum))
    fail("the loss is not finite: the model's weights or its adapter are damaged");
  return loss;
}

}  // namespace temper
