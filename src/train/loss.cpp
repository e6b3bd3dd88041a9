#include "train/loss.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "nn/loss.h"
#include "train/schedule.h"

namespace temper {
namespace {

void fill_with_sequences(TokenBatch& batch, int64_t tokens, int64_t longest) {
  while (batch.size() < tokens)
    batch.add_sequence(std::vector<int32_t>(std::min(longest, tokens - batch.size())));
}

// No real token sees the added ones, and the added targets have no gradient.
void pad(TokenBatch& batch, const Plan& plan) {
  const auto padded = [&](int64_t count, int64_t step) {
    return step == 0 ? count : std::min(round_up(count, step), plan.micro_batch_tokens);
  };
  fill_with_sequences(batch, padded(batch.size(), plan.token_step), plan.longest_row);
  const int64_t targets = padded(std::ssize(batch.labels), plan.target_step);
  batch.outputs.resize(targets, static_cast<int32_t>(batch.size() - 1));
  batch.labels.resize(targets);
  batch.gradient_scales.resize(targets);
}

std::vector<int32_t> dropout_keys(const Rows& group, const Rows& all, uint64_t seed) {
  std::vector<int32_t> keys;
  for (const Example* row : group) {
    Random random(seed, std::find(all.begin(), all.end(), row) - all.begin());
    std::generate_n(std::back_inserter(keys), length_of(*row),
                    [&] { return static_cast<int32_t>(random.next()); });
  }
  return keys;
}

}  // namespace

LossPasses::LossPasses(Decoder& model, const Plan& plan, Ranks& ranks, Likeliest likeliest)
    : model_(model),
      ranks_(ranks),
      plan_(plan),
      bounds_{plan.micro_batch_rows + ceil_div(plan.token_step, plan.longest_row), plan.longest_row},
      recomputation_(
          model.make_recomputation(plan.recomputed_layers, plan.micro_batch_tokens, plan.offload_inputs)),
      likeliest_(likeliest) {
  model.allow_positions(plan.longest_row);
}

Loss LossPasses::run_batch(TokenBatch batch, Task task, float gradient_scale) const {
  Backend& backend = model_.backend();
  const bool replay = plan_.replay && task == Task::kTrain && !backend.in_dry_run();
  const auto targets = std::ssize(batch.labels);
  batch.gradient_scales.assign(targets, gradient_scale);
  if (replay) pad(batch, plan_);
  if (drops(task)) batch.dropout_keys.resize(batch.size());

  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  const auto for_targets = [&] {
    return backend.scratch(DType::kF32, 1, plan_.micro_batch_tokens).slice_cols(0, std::ssize(batch.labels));
  };
  nn::Targets wanted{uploaded.labels, for_targets(), for_targets(), plan_.loss_rows};
  backend.write(wanted.gradient_scales, batch.gradient_scales);
  const Tensor losses = wanted.losses.slice_cols(0, targets);
  Tensor likeliest;
  if (likeliest_ == Likeliest::kWanted)
    likeliest =
        backend.scratch(DType::kI32, 1, plan_.micro_batch_tokens).slice_cols(0, std::ssize(batch.labels));
  wanted.likeliest = likeliest;
  const auto pass = [&] {
    nn::Tape tape = model_.make_tape(plan_.micro_batch_tokens, task == Task::kTrain, uploaded.dropout_keys);
    // Giving the batch away frees its embeddings early, but work that is being recorded may be called again.
    nn::cross_entropy_of_head(
        tape, model_.hidden_states(tape, plan_.replay ? uploaded : std::move(uploaded), recomputation_),
        model_.head(), model_.config().logit_cap, wanted);
    tape.backward();
  };
  if (replay) {
    backend.replay(fmt::format("{} tokens, {} targets", batch.size(), batch.labels.size()), pass);
  } else {
    pass();
  }
  const std::vector<float> values = backend.read_floats(losses);
  Loss loss{std::accumulate(values.begin(), values.end(), 0.0), targets};
  if (likeliest) {
    loss.likeliest.resize(targets);
    backend.read(likeliest.slice_cols(0, targets), DType::kI32, loss.likeliest.data());
  }
  return loss;
}

Loss LossPasses::run(const Rows& rows, Task task, uint64_t dropout_seed) const {
  Loss loss{0, count(rows).targets};
  const std::vector<Rows> groups = split_to_fit(shares_of(rows, ranks_.size())[ranks_.rank()],
                                                plan_.micro_batch_tokens, plan_.micro_batch_rows);
  std::map<const Example*, std::vector<int32_t>> likeliest;
  for (size_t i = 0; i < groups.size(); ++i) {
    ranks_.stop_if_interrupted();
    if (task == Task::kEvaluate && interrupted()) return {};
    if (task == Task::kEvaluate && i > 0)
      show_progress(fmt::format("Evaluating: {}%", 100 * i / groups.size()));
    TokenBatch batch = pack(groups[i]);
    if (drops(task)) batch.dropout_keys = dropout_keys(groups[i], rows, dropout_seed);
    const Loss part = run_batch(std::move(batch), task, 1 / static_cast<float>(loss.targets));
    loss.sum += part.sum;
    if (likeliest_ == Likeliest::kNotWanted) continue;
    auto next = part.likeliest.begin();
    for (const Example* row : groups[i]) {
      likeliest[row].assign(next, next + targets_of(*row));
      next += targets_of(*row);
    }
  }
  if (likeliest_ == Likeliest::kWanted) {
    for (const Example* row : rows) std::ranges::copy(likeliest.at(row), std::back_inserter(loss.likeliest));
  }
  loss.sum = ranks_.sum(loss.sum);
  return loss;
}

void LossPasses::dry_run(Task task) const {
  const int64_t most = plan_.micro_batch_tokens;
  for (const auto& [tokens, targets] : {std::pair{most, most}, {plan_.shortest_row, 1}}) {
    TokenBatch batch;
    fill_with_sequences(batch, tokens, plan_.longest_row);
    batch.outputs.resize(targets);
    batch.labels.resize(targets);
    run_batch(batch, task, 1);
  }
}

Workload workload_of(const Rows& rows, Task task) {
  const RowCounts counts = count(rows);
  return {task, counts.longest, counts.shortest, std::ssize(rows), counts.tokens};
}

Loss evaluate(Backend& backend, const ModelSpec& model, const Rows& rows, const PlanOptions& options,
              Likeliest likeliest) {
  const auto prepared = [&](Decoder& decoder, const Plan& plan) {
    LossPasses passes(decoder, plan, Ranks::alone(), likeliest);
    backend.prepare([&] { passes.dry_run(Task::kEvaluate); });
    return passes;
  };
  const Plan plan = make_plan(backend, model, workload_of(rows, Task::kEvaluate), options, prepared);
  inform("Plan: {}", describe(plan));
  const auto decoder = load_model(backend, model, plan, Task::kEvaluate);
  Loss loss = prepared(*decoder, plan).run(rows, Task::kEvaluate);
  if (!std::isfinite(loss.sum))
    fail("the loss is not finite: the model's weights or its adapter are damaged");
  return loss;
}

}  // namespace temper
