#include "train/token_passes.h"

#include <algorithm>

#include "base/integers.h"

namespace temper {
namespace {

void fill_with_sequences(TokenBatch& batch, int64_t tokens, int64_t longest, bool as_tree) {
  while (batch.size() < tokens) {
    const std::vector<int32_t> ids(std::min(longest, tokens - batch.size()));
    as_tree ? batch.add_branch(ids, 0) : batch.add_sequence(ids);
  }
}

// With the tokens that pad() adds.
int64_t room_for_paths(const Plan& plan) {
  return plan.path_tokens > 0 ? plan.path_tokens + plan.token_step : 0;
}

// To the sizes that are replayed. No real token sees the added ones.
void pad(TokenBatch& batch, const Plan& plan) {
  const auto padded = [&](int64_t count, int64_t step) {
    return step == 0 ? count : std::min(round_up(count, step), plan.micro_batch_tokens);
  };
  fill_with_sequences(batch, padded(batch.size(), plan.token_step), plan.longest_row, batch.is_tree());
  const int64_t targets = padded(std::ssize(batch.labels), plan.target_step);
  batch.outputs.resize(targets, static_cast<int32_t>(batch.size() - 1));
  batch.labels.resize(targets);
  if (!batch.dropout_keys.empty()) batch.dropout_keys.resize(batch.size());
  // The paths' length follows from the tokens, unless that is too little, so that few graphs serve.
  if (!batch.is_tree()) return;
  const int64_t room = room_for_paths(plan);
  const int64_t usual = std::min(room, ceil_div(room * batch.size(), plan.micro_batch_tokens) * 5 / 4);
  const int64_t length = std::ssize(batch.paths) <= usual ? usual : room;
  while (std::ssize(batch.paths) < length)
    batch.paths.push_back(static_cast<int32_t>(std::ssize(batch.paths) % batch.size()));
}

// From a value for each output to one for each of the rows' targets.
template <class Value>
std::vector<Value> of_targets(const TokenBatch& batch, std::vector<Value> values) {
  if (batch.targets.empty()) return values;
  std::vector<Value> each;
  each.reserve(batch.targets.size());
  for (const int32_t output : batch.targets) each.push_back(values[output]);
  return each;
}

// The other way, by adding up.
std::vector<float> of_outputs(const TokenBatch& batch, std::vector<float> scales) {
  if (batch.targets.empty()) return scales;
  std::vector<float> sums(batch.outputs.size());
  for (size_t i = 0; i < scales.size(); ++i) sums[batch.targets[i]] += scales[i];
  return sums;
}

}  // namespace

TokenPasses::TokenPasses(Decoder& model, const Plan& plan)
    : model_(model),
      backend_(model.backend()),
      plan_(plan),
      bounds_{plan.micro_batch_rows + ceil_div(plan.token_step, plan.longest_row), plan.longest_row,
              room_for_paths(plan)},
      recomputation_(
          model.make_recomputation(plan.recomputed_layers, plan.micro_batch_tokens, plan.offload_inputs)) {
  model.allow_positions(plan.longest_row);
}

Tensor TokenPasses::per_label(DType type, const TokenBatch& batch) const {
  return backend_.scratch(type, 1, plan_.micro_batch_tokens).slice_cols(0, std::ssize(batch.labels));
}

nn::Targets TokenPasses::targets_for(const TokenBatch& batch) const {
  return {.losses = per_label(DType::kF32, batch), .chunk = plan_.loss_rows};
}

nn::TokenLogProbs TokenPasses::forward(nn::Tape& tape, DeviceBatch batch, nn::Targets targets) const {
  targets.labels = batch.labels;
  return nn::token_log_probs(tape, model_.hidden_states(tape, std::move(batch), recomputation_),
                             model_.head(), model_.config().logit_cap, std::move(targets));
}

TokenPasses::LogProbs TokenPasses::evaluate(const TokenBatch& batch, std::vector<int32_t>* likeliest) const {
  nn::Targets targets = targets_for(batch);
  if (likeliest != nullptr) targets.likeliest = per_label(DType::kI32, batch);
  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  nn::Tape tape = model_.make_tape(plan_.micro_batch_tokens, false);
  LogProbs log_probs = forward(tape, std::move(uploaded), targets).read(backend_);
  if (likeliest != nullptr) {
    likeliest->resize(log_probs.size());
    backend_.read(targets.likeliest, DType::kI32, likeliest->data());
    *likeliest = of_targets(batch, *likeliest);
  }
  return of_targets(batch, log_probs);
}

TokenPasses::LogProbs TokenPasses::train(TokenBatch batch, float scale) const {
  const bool replay = plan_.replay && !backend_.in_dry_run();
  const auto labels = std::ssize(batch.labels);
  std::vector<float> scales =
      of_outputs(batch, std::vector(batch.targets.empty() ? labels : batch.targets.size(), scale));
  if (replay) pad(batch, plan_);
  scales.resize(batch.labels.size());  // the padding has no gradient

  nn::Targets targets = targets_for(batch);
  targets.gradient_scales = per_label(DType::kF32, batch);
  backend_.write(targets.gradient_scales, scales);
  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  const auto pass = [&] {
    nn::Tape tape = model_.make_tape(plan_.micro_batch_tokens, true);
    // Giving the batch away frees its embeddings early, but work that is being recorded may be called again.
    forward(tape, plan_.replay ? uploaded : std::move(uploaded), targets);
    tape.backward();
  };
  if (replay) {
    backend_.replay(fmt::format("{} tokens, {} targets, {} in paths", batch.size(), batch.labels.size(),
                                batch.paths.size()),
                    pass);
  } else {
    pass();
  }
  return of_targets(batch, nn::TokenLogProbs{targets.losses.slice_cols(0, labels)}.read(backend_));
}

TokenPasses::LogProbs TokenPasses::train(const TokenBatch& batch, const ScalesOf& scales_of) const {
  const nn::Targets targets = targets_for(batch);
  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  nn::Tape tape = model_.make_tape(plan_.micro_batch_tokens, true);
  const nn::TokenLogProbs found = forward(tape, std::move(uploaded), targets);
  LogProbs log_probs = of_targets(batch, found.read(backend_));
  *found.gradient_scales = of_outputs(batch, scales_of(log_probs));
  tape.backward();
  return log_probs;
}

TokenBatch TokenPasses::pack(const Rows& rows, std::optional<uint64_t> dropout_seed) const {
  Packing packing{.as_tree = plan_.path_tokens > 0,
                  .without_last = true,
                  .long_rope_from = long_rope_from(),
                  .dropout_seed = dropout_seed && drops() ? dropout_seed : std::nullopt};
  if (packing.as_tree) {
    TokenBatch tree = temper::pack(rows, packing);
    const int64_t tokens = count(rows).tokens, saved = tokens - std::ssize(rows) - tree.size();
    if (tokens > plan_.micro_batch_tokens ||
        static_cast<double>(saved) > kLeastShared * static_cast<double>(tokens))
      return tree;
  }
  packing.as_tree = false;
  packing.without_last = plan_.shortest_row < plan_.longest_row;  // libraries are faster on whole, equal rows
  return temper::pack(rows, packing);
}

std::vector<TokenBatch> TokenPasses::extremes(Task task) const {
  std::vector<TokenBatch> batches;
  const auto add = [&](int64_t tokens, int64_t targets, int64_t path_tokens) {
    TokenBatch& batch = batches.emplace_back();
    fill_with_sequences(batch, tokens, plan_.longest_row, path_tokens > 0);
    batch.paths.resize(path_tokens);
    batch.outputs.resize(targets);
    batch.labels.resize(targets);
    if (task == Task::kTrain && drops()) batch.dropout_keys.resize(tokens);
  };
  const int64_t most = plan_.micro_batch_tokens, least = std::max<int64_t>(plan_.shortest_row - 1, 1);
  add(most, most, 0);
  add(plan_.shortest_row < plan_.longest_row ? least : plan_.shortest_row, 1, 0);
  if (plan_.path_tokens == 0) return batches;
  add(most, most, room_for_paths(plan_));
  add(least, 1, least);
  return batches;
}

}  // namespace temper
