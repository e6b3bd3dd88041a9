#include "train/token_passes.h"

#include <algorithm>

#include "base/integers.h"
#include "base/random.h"

namespace temper {
namespace {

void fill_with_sequences(TokenBatch& batch, int64_t tokens, int64_t longest) {
  while (batch.size() < tokens)
    batch.add_sequence(std::vector<int32_t>(std::min(longest, tokens - batch.size())));
}

// To the sizes that are replayed. No real token sees the added ones.
void pad(TokenBatch& batch, const Plan& plan) {
  const auto padded = [&](int64_t count, int64_t step) {
    return step == 0 ? count : std::min(round_up(count, step), plan.micro_batch_tokens);
  };
  fill_with_sequences(batch, padded(batch.size(), plan.token_step), plan.longest_row);
  const int64_t targets = padded(std::ssize(batch.labels), plan.target_step);
  batch.outputs.resize(targets, static_cast<int32_t>(batch.size() - 1));
  batch.labels.resize(targets);
  if (!batch.dropout_keys.empty()) batch.dropout_keys.resize(batch.size());
}

}  // namespace

TokenPasses::TokenPasses(Decoder& model, const Plan& plan)
    : model_(model),
      backend_(model.backend()),
      plan_(plan),
      bounds_{plan.micro_batch_rows + ceil_div(plan.token_step, plan.longest_row), plan.longest_row},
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

nn::Tape TokenPasses::make_tape(const DeviceBatch& batch, bool recording) const {
  return model_.make_tape(plan_.micro_batch_tokens, recording, batch.dropout_keys);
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
  nn::Tape tape = make_tape(uploaded, false);
  LogProbs log_probs = forward(tape, std::move(uploaded), targets).read(backend_);
  if (likeliest != nullptr) {
    likeliest->resize(log_probs.size());
    backend_.read(targets.likeliest, DType::kI32, likeliest->data());
  }
  return log_probs;
}

TokenPasses::LogProbs TokenPasses::train(TokenBatch batch, float scale) const {
  const bool replay = plan_.replay && !backend_.in_dry_run();
  const auto labels = std::ssize(batch.labels);
  std::vector<float> scales(labels, scale);
  if (replay) pad(batch, plan_);
  scales.resize(batch.labels.size());  // the padding has no gradient

  nn::Targets targets = targets_for(batch);
  targets.gradient_scales = per_label(DType::kF32, batch);
  backend_.write(targets.gradient_scales, scales);
  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  const auto pass = [&] {
    nn::Tape tape = make_tape(uploaded, true);
    // Giving the batch away frees its embeddings early, but work that is being recorded may be called again.
    forward(tape, plan_.replay ? uploaded : std::move(uploaded), targets);
    tape.backward();
  };
  if (replay) {
    backend_.replay(fmt::format("{} tokens, {} targets", batch.size(), batch.labels.size()), pass);
  } else {
    pass();
  }
  return nn::TokenLogProbs{targets.losses.slice_cols(0, labels)}.read(backend_);
}

TokenPasses::LogProbs TokenPasses::train(const TokenBatch& batch, const ScalesOf& scales_of) const {
  const nn::Targets targets = targets_for(batch);
  DeviceBatch uploaded = model_.upload(batch, plan_.micro_batch_tokens, bounds_);
  nn::Tape tape = make_tape(uploaded, true);
  const nn::TokenLogProbs found = forward(tape, std::move(uploaded), targets);
  LogProbs log_probs = found.read(backend_);
  *found.gradient_scales = scales_of(log_probs);
  tape.backward();
  return log_probs;
}

TokenBatch TokenPasses::pack_for_training(const Rows& rows, std::span<const int64_t> numbers,
                                          uint64_t seed) const {
  TokenBatch batch = pack(rows);
  for (size_t i = 0; drops() && i < rows.size(); ++i) {
    Random random(seed, numbers[i]);
    std::generate_n(std::back_inserter(batch.dropout_keys), length_of(*rows[i]),
                    [&] { return static_cast<int32_t>(random.next()); });
  }
  return batch;
}

std::array<TokenBatch, 2> TokenPasses::extremes(Task task) const {
  const auto blank = [&](int64_t tokens, int64_t targets) {
    TokenBatch batch;
    fill_with_sequences(batch, tokens, plan_.longest_row);
    batch.outputs.resize(targets);
    batch.labels.resize(targets);
    if (task == Task::kTrain && drops()) batch.dropout_keys.resize(tokens);
    return batch;
  };
  return {blank(plan_.micro_batch_tokens, plan_.micro_batch_tokens), blank(plan_.shortest_row, 1)};
}

}  // namespace temper
