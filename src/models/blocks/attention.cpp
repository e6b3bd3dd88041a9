#include "models/blocks/attention.h"

#include <algorithm>

#include "models/blocks/pre_norm.h"
#include "models/blocks/token_block.h"
#include "nn/functional.h"

namespace temper {
namespace {

class AttentionBlock final : public TokenBlock {
 public:
  explicit AttentionBlock(AttentionOptions options) : options_(std::move(options)) {
    norms_ = {.input = add_norm(options_.norm), .epsilon = options_.epsilon};
    q_norm_ = add_norm(options_.q_norm);
    k_norm_ = add_norm(options_.k_norm);
    norms_.output = add_norm(options_.output_norm);
    qkv_ = add_linear(options_.qkv);
    out_ = add_linear({options_.out});
  }

  StateSpec state() const override {
    const int64_t width = options_.kv_heads * options_.head_size;
    return {.per_token = {width, width}};
  }

  PassNeeds needs() const override { return {options_.rotation, options_.window}; }

 private:
  nn::QkvColumns columns(const BlockWeights& weights) const {
    const auto& parts = weights[qkv_].projections;
    if (parts.size() == 3) return {parts[0].columns, parts[1].columns, parts[2].columns};
    const int64_t q = options_.heads * options_.head_size;
    const int64_t kv = options_.kv_heads * options_.head_size;
    return {{0, q}, {q, kv}, {q + kv, kv}};
  }

  // Empty if the block does not rotate.
  Tensor rope_table_in(const TokenPass& pass) const {
    return options_.rotation ? pass.rope_tables->of(*options_.rotation) : Tensor();
  }

  ops::Attention pattern(const KeyRanges& ranges) const {
    const auto within = ranges.window_begins.find(options_.window);
    const bool windowed = within != ranges.window_begins.end();
    return {.key_begin = windowed ? within->second : ranges.begin,
            .key_end = ranges.end,
            .head_size = options_.head_size,
            .scale = options_.scale,
            .soft_cap = options_.soft_cap,
            .most_keys = windowed ? std::min(ranges.most_keys, options_.window) : ranges.most_keys};
  }

  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override {
    ops::Attention op = pattern(pass.ranges.front());
    if (!pass.ranges.front().window_begins.contains(options_.window)) {
      op.segments = pass.segments;
      op.longest = pass.longest_row;
    }
    const nn::QkvColumns parts = columns(weights);
    const auto branch = [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
      nn::Var qkv = nn::linear(tape, weights[qkv_], x);
      if (const Tensor& q_norm = weights[q_norm_].weight)
        qkv = nn::norm_heads(tape, qkv, parts, q_norm, weights[k_norm_].weight, options_.epsilon);
      if (const Tensor table = rope_table_in(pass))
        qkv = nn::rope_in_place(
            tape, qkv, parts, {.table = table, .positions = pass.positions, .head_size = options_.head_size});
      return nn::linear(tape, weights[out_], nn::attention(tape, qkv, parts, op), addend, wanted);
    };
    norms_.train(tape, weights, streams.front(), result, branch);
  }

  Tensor attend_in_cache(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass,
                         const BlockState& state, const Tensor& qkv) const {
    const nn::QkvColumns parts = columns(weights);
    const Tensor q = parts.q.of(qkv);
    const Tensor table = rope_table_in(pass);
    const Tensor& keys = state.per_token[0];
    const Tensor& values = state.per_token[1];
    tape.run(ops::StoreKeys{q, parts.k.of(qkv), parts.v.of(qkv), weights[q_norm_].weight,
                            weights[k_norm_].weight, table, table ? pass.positions : Tensor(),
                            pass.token_rows, keys, values, options_.head_size, options_.epsilon});
    Tensor out = tape.like(q);
    for (const KeyRanges& ranges : pass.ranges) {
      ops::Attention op = pattern(ranges);
      if (!pass.in_parts) {
        tape.run(ops::CachedAttention{q, keys, values, op.key_begin, op.key_end, out, op.head_size, op.scale,
                                      op.soft_cap, op.most_keys});
        continue;
      }
      op.q = q.slice_rows(ranges.first_token, ranges.end.cols);
      op.k = keys;
      op.v = values;
      op.out = out.slice_rows(ranges.first_token, op.q.rows);
      op.log_sum_exp = tape.per_token(DType::kF32, options_.heads, op.q.rows);
      tape.run(op);
    }
    return out;
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override {
    Residual& x = streams.front();
    const Tensor attended =
        attend_in_cache(tape, weights, pass, state, norms_.project_in(tape, weights, qkv_, x));
    norms_.project_out(tape, weights, out_, attended, x);
  }

  AttentionOptions options_;
  PreNorm norms_;
  NormId q_norm_{}, k_norm_{};
  LinearId qkv_{}, out_{};
};

}  // namespace

std::shared_ptr<const Block> attention_block(AttentionOptions options) {
  return std::make_shared<AttentionBlock>(std::move(options));
}

}  // namespace temper
