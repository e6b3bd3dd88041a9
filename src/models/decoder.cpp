// The decoder's forward pass. The tape derives the backward pass from it.

#include "models/decoder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "nn/functions.h"

namespace temper {
namespace {

Tensor upload(nn::Tape& tape, const std::vector<int32_t>& values) {
  Tensor tensor = tape.per_token(DType::kI32, 1, std::ssize(values));
  tape.backend().write(tensor, values);
  return tensor;
}

// Kernels use ids as addresses, so none may lie outside the embedding table.
void check_ids(const std::vector<int32_t>& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary)
      fail("tokenizer.json gives token {}, but the vocab_size in config.json is {}", id, vocabulary);
  }
}

// Stores the new rows after the `cached` ones, and returns them all.
nn::Var extend(nn::Tape& tape, const Tensor& cache, int64_t cached, const nn::Var& added) {
  tape.run(ops::Copy{added.value, cache.slice_rows(cached, added.value.rows)});
  return {cache.slice_rows(0, cached + added.value.rows)};
}

}  // namespace

// The residual stream is branch + trunk. The norm that reads it next does the addition.
struct Decoder::Residual {
  nn::Var branch;
  nn::Var trunk;  // may be empty
};

// What all layers of a pass share.
struct Decoder::Context {
  ops::Rope rotation;
  ops::Attention pattern;
  const KvCache* cache;
  int64_t cached;
};

Decoder::Residual Decoder::layer_forward(nn::Tape& tape, size_t index, const Context& context,
                                         const Residual& input) const {
  const Layer& layer = layers_[index];
  const auto before_attention =
      nn::add_rms_norm(tape, input.branch, input.trunk, layer.attention_norm, config_.norm_epsilon);
  const auto qkv = nn::linear(tape, layer.qkv, before_attention.out);
  const nn::Var q = nn::rope_in_place(tape, qkv[0], context.rotation);
  nn::Var k = nn::rope_in_place(tape, qkv[1], context.rotation);
  nn::Var v = qkv[2];
  if (context.cache != nullptr) {
    k = extend(tape, context.cache->keys[index], context.cached, k);
    v = extend(tape, context.cache->values[index], context.cached, v);
  }
  const nn::Var attended =
      nn::linear(tape, layer.attention_out, nn::attention(tape, q, k, v, context.pattern))[0];

  const auto before_mlp =
      nn::add_rms_norm(tape, attended, before_attention.sum, layer.mlp_norm, config_.norm_epsilon);
  const auto gate_up = nn::linear(tape, layer.gate_up, before_mlp.out);
  return {nn::linear(tape, layer.down, nn::swiglu(tape, gate_up[0], gate_up[1]))[0], before_mlp.sum};
}

nn::Var Decoder::hidden_states(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options) const {
  check_ids(batch.ids, config_.vocabulary);
  TEMPER_ASSERT(*std::max_element(batch.positions.begin(), batch.positions.end()) < rope_table_.rows);
  const Context context{
      {.table = rope_table_, .positions = upload(tape, batch.positions), .head_size = config_.head_size},
      {.key_begin = upload(tape, batch.key_begin),
       .key_end = upload(tape, batch.key_end),
       .head_size = config_.head_size,
       .scale = 1 / std::sqrt(static_cast<float>(config_.head_size))},
      options.cache,
      batch.positions.front()};
  const Tensor outputs = upload(tape, batch.outputs);

  Residual stream{nn::gather_rows(tape, {embedding_}, upload(tape, batch.ids))};
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!options.recompute) {
      stream = layer_forward(tape, i, context, stream);
      continue;
    }
    stream.branch = tape.recompute(stream.branch, [this, i, context](nn::Tape& inner, const nn::Var& x) {
      const Residual output = layer_forward(inner, i, context, {x});
      return nn::add_in_place(inner, output.branch, output.trunk);
    });
  }
  const auto last = nn::add_rms_norm(tape, stream.branch, stream.trunk, final_norm_, config_.norm_epsilon);
  return nn::gather_rows(tape, last.out, outputs);
}

Tensor Decoder::logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options) const {
  const Tensor hidden = hidden_states(tape, batch, options).value;
  Tensor logits = backend_.scratch(DType::kF32, hidden.rows, config_.vocabulary);
  tape.run(ops::Matmul{.a = hidden, .b = head_, .out = logits});
  return logits;
}

Tensor Decoder::losses(nn::Tape& tape, const TokenBatch& batch, float gradient_scale,
                       const PassOptions& options) const {
  check_ids(batch.labels, config_.vocabulary);
  const Tensor labels =
      upload(tape, batch.labels);  // first, since a copy to a GPU waits for the work before it
  return nn::cross_entropy_of_head(tape, hidden_states(tape, batch, options), head_, labels, gradient_scale);
}

}  // namespace temper
