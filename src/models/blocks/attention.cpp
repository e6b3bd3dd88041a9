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
    v_norm_ = add_norm(options_.v_norm);
    norms_.output = add_norm(options_.output_norm);
    sinks_ = add_norm(options_.sinks);
    qkv_ = add_linear(options_.qkv);
    out_ = add_linear({options_.out});
    if (options_.rotation && options_.rotation->growth) query_rotation_ = options_.rotation;
    if (options_.rotation) options_.rotation->growth.reset();
  }

  StateSpec state() const override {
    if (options_.sharing == kTakes) return {};
    return {.per_token = {kv_width(), kv_width()}};
  }

  PassNeeds needs() const override { return {options_.rotation, options_.window, query_rotation_}; }

 private:
  using enum AttentionOptions::Sharing;

  // Queries, keys and values in one matrix, with the queries' gates if there are any.
  struct Heads {
    nn::Var qkv;
    nn::QkvColumns columns;
    nn::Var gates;
  };

  int64_t q_width() const { return options_.heads * options_.head_size; }
  int64_t kv_width() const { return options_.kv_heads * options_.head_size; }

  // From the first linear layer's output.
  Heads heads_in(nn::Tape& tape, const BlockWeights& weights, const nn::Var& y) const {
    const auto& parts = weights[qkv_].projections;
    const nn::QkvColumns joined = nn::QkvColumns::of_widths(q_width(), kv_width());
    if (options_.sharing == kTakes) return {y, {parts[0].columns}};
    if (parts.size() == 1)
      return {y, {{0, q_width()}, {q_width(), kv_width()}, {q_width() + kv_width(), kv_width()}}};
    if (parts.size() == 2)
      return {nn::join_columns(tape, {{y, parts[0].columns}, {y, parts[1].columns}, {y, parts[1].columns}}),
              joined};
    const nn::QkvColumns columns{parts[0].columns, parts[1].columns, parts[2].columns};
    if (!options_.gated) return {y, columns};
    const auto [qkv, gates] = nn::split_gates(tape, y, columns, options_.head_size);
    return {qkv, joined, gates};
  }

  // Empty without a rotation.
  static Tensor table_of(const TokenPass& pass, const std::optional<Rotation>& rotation) {
    return rotation ? pass.rope_tables->of(*rotation) : Tensor();
  }

  nn::Var norm_and_rotate(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, nn::Var qkv,
                          const nn::QkvColumns& columns) const {
    const Tensor table = table_of(pass, options_.rotation), q_table = table_of(pass, query_rotation_);
    if (const Tensor& q_norm = weights[q_norm_].weight)
      return nn::norm_heads(tape, qkv, columns, {q_norm, weights[k_norm_].weight, weights[v_norm_].weight},
                            options_.epsilon, {table, q_table, pass.positions});
    if (!table) return qkv;
    return nn::rope_in_place(tape, qkv, columns,
                             {.table = table, .positions = pass.positions, .head_size = options_.head_size},
                             q_table);
  }

  size_t keys_stream() const { return kTokenStreams + 2 * options_.shared_keys; }

  void give(Streams& streams, nn::Var keys, nn::Var values) const {
    streams.resize(std::max(streams.size(), keys_stream() + 2));
    streams[keys_stream()] = {std::move(keys)};
    streams[keys_stream() + 1] = {std::move(values)};
  }

  const nn::Var& shared(const Streams& streams, size_t index) const {
    return streams.at(keys_stream() + index).branch;
  }

  nn::Var through_gates(nn::Tape& tape, const nn::Var& gates, const nn::Var& attended) const {
    return options_.gated ? nn::gated(tape, gates, attended, ops::Activation::kSigmoid) : attended;
  }

  ops::Attention pattern(const KeyRanges& ranges) const {
    const auto within = ranges.window_begins.find(options_.window);
    const bool windowed = within != ranges.window_begins.end();
    return {.key_begin = windowed ? within->second : ranges.begin,
            .key_end = windowed ? ranges.window_end : ranges.end,
            .head_size = options_.head_size,
            .scale = options_.scale,
            .soft_cap = options_.soft_cap,
            .most_keys = windowed ? std::min(ranges.most_keys, options_.window) : ranges.most_keys};
  }

  void train(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, Streams& streams,
             nn::Result result) const override {
    ops::Attention op = pattern(pass.ranges.front());
    op.segments = pass.segments;
    op.longest = pass.longest_row;
    if (pass.ranges.front().window_begins.contains(options_.window)) op.window = options_.window;
    // Room for the shared streams is made first, since `norms_` holds on to the first stream.
    if (options_.sharing == kGives) give(streams, {}, {});
    const auto branch = [&](const nn::Var& x, const nn::Var& addend, nn::Result wanted) {
      auto [qkv, columns, gates] = heads_in(tape, weights, nn::linear(tape, weights[qkv_], x));
      qkv = norm_and_rotate(tape, weights, pass, std::move(qkv), columns);
      nn::AttentionExtras extras{.sinks = weights[sinks_].weight, .keys = pass.paths.of_tokens};
      // In training, the first of the two streams has both keys and values.
      if (options_.sharing == kGives)
        give(streams, nn::join_columns(tape, {{qkv, columns.k}, {qkv, columns.v}}), {});
      if (options_.sharing == kTakes) {
        const nn::QkvColumns joined = nn::QkvColumns::of_widths(0, kv_width());
        columns = {columns.q, joined.k, joined.v};
        extras.kv = shared(streams, 0);
      }
      const nn::Var attended = nn::attention(tape, qkv, columns, op, extras);
      return nn::linear(tape, weights[out_], through_gates(tape, gates, attended), addend, wanted);
    };
    norms_.train(tape, weights, streams.front(), result, branch);
  }

  // Returns the queries, ready for attention.
  Tensor store_keys(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass,
                    const BlockState& state, const Heads& heads) const {
    const Tensor& qkv = heads.qkv.value;
    Tensor q = heads.columns.q.of(qkv), v = heads.columns.v.of(qkv);
    if (const Tensor& v_norm = weights[v_norm_].weight) {
      const Tensor normed = tape.like(v);
      tape.run(ops::HeadNorm{std::exchange(v, normed), v_norm, normed, options_.epsilon});
    }
    const Tensor table = table_of(pass, options_.rotation);
    const Tensor& rows = options_.window > 0 ? pass.window_rows : pass.token_rows;
    tape.run(ops::StoreKeys{q, heads.columns.k.of(qkv), v, weights[q_norm_].weight, weights[k_norm_].weight,
                            table, table ? pass.positions : Tensor(), rows, state.per_token[0],
                            state.per_token[1], options_.head_size, options_.epsilon,
                            table_of(pass, query_rotation_)});
    return q;
  }

  Tensor attend_in_cache(nn::Tape& tape, const TokenPass& pass, const Tensor& q, const Tensor& keys,
                         const Tensor& values, const Tensor& sinks) const {
    Tensor out = tape.like(q);
    for (const KeyRanges& ranges : pass.ranges) {
      ops::Attention op = pattern(ranges);
      if (!pass.in_parts) {
        tape.run(ops::CachedAttention{q, keys, values, op.key_begin, op.key_end, out, op.head_size, op.scale,
                                      op.soft_cap, op.most_keys, sinks});
        continue;
      }
      op.q = q.slice_rows(ranges.first_token, ranges.end.cols);
      op.k = keys;
      op.v = values;
      op.out = out.slice_rows(ranges.first_token, op.q.rows);
      op.log_sum_exp = tape.per_token(DType::kF32, options_.heads, op.q.rows);
      tape.run(op);
      if (sinks) tape.run(ops::AddSinks{op.out, op.log_sum_exp, sinks});
    }
    return out;
  }

  void decode(nn::Tape& tape, const BlockWeights& weights, const TokenPass& pass, const BlockState& state,
              Streams& streams) const override {
    // What is shared is the cache itself.
    if (options_.sharing == kGives) give(streams, {state.per_token[0]}, {state.per_token[1]});
    Residual& x = streams.front();
    const Heads heads = heads_in(tape, weights, {norms_.project_in(tape, weights, qkv_, x)});
    const bool takes = options_.sharing == kTakes;
    const Tensor q = takes ? norm_and_rotate(tape, weights, pass, heads.qkv, heads.columns).value
                           : store_keys(tape, weights, pass, state, heads);
    const Tensor attended =
        attend_in_cache(tape, pass, q, takes ? shared(streams, 0).value : state.per_token[0],
                        takes ? shared(streams, 1).value : state.per_token[1], weights[sinks_].weight);
    norms_.project_out(tape, weights, out_, through_gates(tape, heads.gates, {attended}).value, x);
  }

  AttentionOptions options_;
  PreNorm norms_;
  std::optional<Rotation> query_rotation_;
  NormId q_norm_{}, k_norm_{}, v_norm_{}, sinks_{};
  LinearId qkv_{}, out_{};
};

}  // namespace

std::shared_ptr<const Block> attention_block(AttentionOptions options) {
  return std::make_shared<AttentionBlock>(std::move(options));
}

}  // namespace temper
