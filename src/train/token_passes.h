#pragma once

#include "data/text/packing.h"
#include "nn/loss.h"
#include "plan/plan.h"

namespace temper {

// Takes micro-batches through a language model as a plan says, for objectives on token log-probabilities.
// Each pass returns those of the rows' targets, row after row.
class TokenPasses {
 public:
  using LogProbs = std::vector<float>;
  using ScalesOf = std::function<std::vector<float>(const LogProbs&)>;

  TokenPasses(Decoder& model, const Plan& plan);

  // With no gradient. `likeliest`, if given, receives the token with the largest logit at each target's
  // place.
  LogProbs evaluate(const TokenBatch& batch, std::vector<int32_t>* likeliest = nullptr) const;
  // Adds the gradient of -scale * sum(log-probabilities). The plan may have this pass replayed.
  LogProbs train(TokenBatch batch, float scale) const;
  // The same with a scale for each target, which may depend on the log-probabilities.
  LogProbs train(const TokenBatch& batch, const ScalesOf& scales_of) const;

  // A micro-batch of rows that fit the plan, as a prefix tree if that pays. Rows to be trained need a seed.
  TokenBatch pack(const Rows& rows, std::optional<uint64_t> dropout_seed = {}) const;
  std::optional<int64_t> long_rope_from() const { return model_.long_rope_from(); }
  // The largest and the smallest micro-batch of each kind, for a dry run.
  std::vector<TokenBatch> extremes(Task task) const;

 private:
  bool drops() const { return model_.adapter().has_dropout(); }
  Tensor per_label(DType type, const TokenBatch& batch) const;
  nn::Targets targets_for(const TokenBatch& batch) const;
  nn::TokenLogProbs forward(nn::Tape& tape, DeviceBatch batch, nn::Targets targets) const;

  const Decoder& model_;
  Backend& backend_;
  Plan plan_;
  RowBounds bounds_;
  Recomputation recomputation_;
};

}  // namespace temper
