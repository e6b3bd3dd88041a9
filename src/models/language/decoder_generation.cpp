// The decoder's pass over a KV cache. It needs no backward pass, so small steps are fused into the products.

#include "models/language/decoder.h"
#include "nn/project.h"

namespace temper {

Tensor Decoder::attend_in_cache(nn::Tape& tape, const DecoderLayer& layer, size_t index,
                                const DeviceBatch& batch, const KvCache& cache, const Tensor& qkv) const {
  const Tensor q = layer.columns.q.of(qkv);
  const Tensor table = rope_table_of(index);
  const Tensor& keys = cache.keys[index];
  const Tensor& values = cache.values[index];
  tape.run(ops::StoreKeys{q, layer.columns.k.of(qkv), layer.columns.v.of(qkv), layer.q_norm, layer.k_norm,
                          table, table ? batch.positions : Tensor(), batch.slots, keys, values,
                          config_.head_size, config_.norm_epsilon});
  Tensor out = tape.like(q);
  for (const KeyRanges& ranges : batch.ranges) {
    ops::Attention op = attention_of(index, ranges);
    if (!batch.in_parts) {
      tape.run(ops::CachedAttention{q, keys, values, op.key_begin, op.key_end, out, op.head_size, op.scale,
                                    op.soft_cap, op.most_keys});
      continue;
    }
    op.q = q.slice_rows(ranges.first_token, ranges.end.cols);
    op.k = keys;
    op.v = values;
    op.out = out.slice_rows(ranges.first_token, op.q.rows);
    op.log_sum_exp = tape.per_token(DType::kF32, config_.heads, op.q.rows);
    tape.run(op);
  }
  return out;
}

Tensor Decoder::generating_layer(nn::Tape& tape, const DecoderLayer& layer, size_t index,
                                 const DeviceBatch& batch, const KvCache& cache, Tensor x) const {
  const float epsilon = config_.norm_epsilon;
  const auto plus_x = [&](const nn::Linear& linear, const Tensor& input, const Tensor& output_norm) {
    if (!output_norm) return nn::project(tape, linear, input, {.addend = x});
    const nn::Var branch =
        nn::add_rms_norm(tape, {nn::project(tape, linear, input, {})}, {}, output_norm, epsilon).out;
    return nn::add_in_place(tape, branch, {x}).value;
  };
  const Tensor attended = attend_in_cache(tape, layer, index, batch, cache,
                                          nn::project(tape, layer.qkv, x, {layer.attention_norm, epsilon}));
  x = plus_x(layer.attention_out, attended, layer.attention_output_norm);
  const Tensor hidden =
      nn::project(tape, layer.gate_up, x,
                  {.norm_weight = layer.mlp_norm, .epsilon = epsilon, .gate = config_.activation});
  return plus_x(layer.down, hidden, layer.mlp_output_norm);
}

Tensor Decoder::next_logits(const DeviceBatch& batch, int64_t capacity, const KvCache& cache,
                            Tensor place) const {
  nn::Tape tape = make_tape(capacity, false);
  nn::RecomputedLayers first = first_layers(0);
  const size_t streamed = first.weights.size();
  first.forward = [&](nn::Tape& inner, size_t i, const Tensor& block, const nn::Var& input, nn::Result) {
    return nn::Var{generating_layer(inner, *arrived(i, block), i, batch, cache, input.value)};
  };
  Tensor x = nn::recompute(tape, std::move(first), embed(tape, batch.ids, batch.embedded)).value;
  for (size_t i = streamed; i < layers_.size(); ++i)
    x = generating_layer(tape, layers_[i], i, batch, cache, std::move(x));
  if (!batch.outputs) return {};

  if (x.rows > 1 || batch.outputs.cols > 1) x = nn::gather_rows(tape, {x}, batch.outputs).value;
  if (!place) place = backend_.scratch(DType::kF32, x.rows, config_.vocabulary);
  const nn::Linear to_logits{{{kHeadModule, head().working, {0, config_.vocabulary}}}};
  // The head is too large to be decoded ahead.
  nn::Tape last(backend_, {capacity, margin_}, false);
  nn::project(last, to_logits, x,
              {.norm_weight = final_norm_, .epsilon = config_.norm_epsilon, .out = place});
  if (config_.logit_cap > 0) tape.run(ops::ScaleBiasCap{.x = place, .soft_cap = config_.logit_cap});
  return place;
}

}  // namespace temper
