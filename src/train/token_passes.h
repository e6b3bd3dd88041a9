#pragma once

#include <array>

#include "data/text/packing.h"
#include "nn/loss.h"
#include "plan/plan.h"

namespace temper {

// Takes micro-batches through a language model as a plan says, for objectives on token log-probabilities.
// Each pass returns those of the batch's labels.
class TokenPasses {
 public:
  using LogProbs = std::vector<float>;
  using ScalesOf = std::function<std::vector<float>(const LogProbs&)>;

  TokenPasses(Decoder& model, const Plan& plan);

  // With no gradient. `likeliest`, if given, receives the token with the largest logit at each label's place.
  LogProbs evaluate(const TokenBatch& batch, std::vector<int32_t>* likeliest = nullptr) const;
  // Adds the gradient of -scale * sum(log-probabilities). The plan may have this pass replayed.
  LogProbs train(TokenBatch batch, float scale) const;
  // The same with a scale for each label, which may depend on the log-probabilities.
  LogProbs train(const TokenBatch& batch, const ScalesOf& scales_of) const;

  // Packs rows to be trained. What an adapter drops depends only on `seed`, a row's number and a token's
  // place.
  TokenBatch pack_for_training(const Rows& rows, std::span<const int64_t> numbers, uint64_t seed) const;
  // The largest and the smallest micro-batch, for a dry run.
  std::array<TokenBatch, 2> extremes(Task task) const;

 private:
  bool drops() const { return model_.adapter().has_dropout(); }
  Tensor per_label(DType type, const TokenBatch& batch) const;
  nn::Targets targets_for(const TokenBatch& batch) const;
  nn::Tape make_tape(const DeviceBatch& batch, bool recording) const;
  nn::TokenLogProbs forward(nn::Tape& tape, DeviceBatch batch, nn::Targets targets) const;

  const Decoder& model_;
  Backend& backend_;
  Plan plan_;
  RowBounds bounds_;
  Recomputation recomputation_;
};

}  // namespace temper
