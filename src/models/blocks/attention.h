#pragma once

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"
#include "nn/attention.h"

namespace temper {

// Causal self-attention with grouped queries, whose state is its keys and values.
class AttentionBlock final : public TokenBlock {
 public:
  struct Options {
    Module norm;
    Module q_norm, k_norm, output_norm;  // optional; the first two act on each head
    std::vector<Module> qkv;             // three projections, or one that gives all three
    Module out;
    int64_t heads = 0;
    int64_t kv_heads = 0;
    int64_t head_size = 0;
    float epsilon = 0;
    float scale = 1;     // of the scores
    float soft_cap = 0;  // of the scores, or 0
    int64_t window = 0;  // as in PassNeeds
    std::optional<Rotation> rotation;
  };

  explicit AttentionBlock(Options options);

  StateSpec state() const override;
  PassNeeds needs() const override { return {options_.rotation, options_.window}; }

 private:
  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override;
  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override;

  nn::QkvColumns columns(const BlockWeights& weights) const;
  Tensor rope_table_in(const TokenPass& pass) const;  // empty if the block does not rotate
  ops::Attention pattern(const KeyRanges& ranges) const;
  Tensor attend_in_cache(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass,
                         const BlockState& state, const Tensor& qkv) const;

  Options options_;
  PreNorm norms_;
  NormId q_norm_{}, k_norm_{};
  LinearId qkv_{}, out_{};
};

}  // namespace temper
