// The decoder's forward pass. The tape derives the backward pass from it.

#include "models/decoder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "nn/gated_mlp.h"
#include "nn/recompute.h"

namespace temper {
namespace {

// Stores the new rows after the `cached` ones, and returns them all.
Tensor extend(nn::Tape& tape, const Tensor& cache, int64_t cached, const Tensor& added) {
  tape.run(ops::Copy{added, cache.slice_rows(cached, added.rows)});
  return cache.slice_rows(0, cached + added.rows);
}

}  // namespace

// The residual stream is branch + trunk. The norm that reads it next does the addition, unless the branch's
// last product has, which costs a library's products less.
struct Decoder::Residual {
  nn::Var branch;
  nn::Var trunk;  // may be empty

  // `add` makes the branch, plus what it is given.
  template <class Add>
  static Residual of(const nn::Tape& tape, const nn::Var& trunk, Add add) {
    return tape.backend().has_matmul_library() ? Residual{add(trunk)} : Residual{add(nn::Var()), trunk};
  }
};

// What all layers of a pass share.
struct Decoder::Context {
  ops::Rope rotation;
  ops::Attention pattern;
  const KvCache* cache;
  int64_t cached;
};

Decoder::Residual Decoder::attention_block(nn::Tape& tape, const DecoderLayer& layer, size_t index,
                                           const Context& context, const Residual& input) const {
  const auto normed =
      nn::add_rms_norm(tape, input.branch, input.trunk, layer.attention_norm, config_.norm_epsilon);
  const auto& parts = layer.qkv.projections;
  const nn::QkvColumns columns{parts[0].columns, parts[1].columns, parts[2].columns};
  const nn::Var qkv =
      nn::rope_in_place(tape, nn::linear(tape, layer.qkv, normed.out), columns, context.rotation);
  ops::Attention pattern = context.pattern;
  if (context.cache != nullptr) {
    pattern.k = extend(tape, context.cache->keys[index], context.cached, columns.k.of(qkv.value));
    pattern.v = extend(tape, context.cache->values[index], context.cached, columns.v.of(qkv.value));
  }
  const nn::Var attended = nn::attention(tape, qkv, columns, pattern);
  return Residual::of(tape, normed.sum, [&](const nn::Var& addend) {
    return nn::linear(tape, layer.attention_out, attended, addend);
  });
}

Decoder::Residual Decoder::mlp_block(nn::Tape& tape, const DecoderLayer& layer, Residual input,
                                     nn::Result result) const {
  const auto normed = nn::add_rms_norm(tape, input.branch, input.trunk, layer.mlp_norm, config_.norm_epsilon);
  input = {};
  return Residual::of(tape, normed.sum, [&](const nn::Var& addend) {
    return nn::gated_mlp(tape, layer.gate_up, layer.down, normed.out, addend, result);
  });
}

nn::Var Decoder::recomputed_layer(nn::Tape& tape, size_t index, const Tensor& block, const Context& context,
                                  const nn::Var& x, nn::Result result) const {
  const DecoderLayer* layer = &layers_[index];
  std::shared_ptr<DecoderLayer> streamed;
  if (layer->block.on_host) {
    streamed = std::make_shared<DecoderLayer>(layer->moved_to(block));
    layer = streamed.get();
    if (tape.recording()) tape.record([streamed](nn::Tape&) {});  // the later steps refer to it
  }
  // Whichever way the pass is going, it is done with one neighbour and has not reached the other.
  for (const size_t neighbour : {index - 1, index + 1}) {
    if (neighbour >= static_cast<size_t>(placement_.streamed_layers)) continue;
    for (const HostTensor& weight : layers_[neighbour].mapped) release_pages(weight);
  }
  const Residual output = mlp_block(tape, *layer, attention_block(tape, *layer, index, context, {x}), result);
  return output.trunk.value ? nn::add_in_place(tape, output.branch, output.trunk) : output.branch;
}

nn::Var Decoder::hidden_states(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const {
  const Context context{{.table = rope_table_, .positions = batch.positions, .head_size = config_.head_size},
                        {.key_begin = batch.key_begin,
                         .key_end = batch.key_end,
                         .head_size = config_.head_size,
                         .scale = 1 / std::sqrt(static_cast<float>(config_.head_size)),
                         .segments = batch.segments,
                         .longest = options.longest_row},
                        options.cache,
                        batch.cached};
  nn::RecomputedLayers first{.parking = options.parking};
  const size_t recomputed =
      std::max(tape.recording() ? options.recomputed_layers : 0, placement_.streamed_layers);
  for (size_t i = 0; i < recomputed; ++i) first.weights.push_back(layers_[i].block);
  first.forward = [this, context](nn::Tape& inner, size_t i, const Tensor& block, const nn::Var& x,
                                  nn::Result result) {
    return recomputed_layer(inner, i, block, context, x, result);
  };

  nn::Var embedded =
      batch.ids ? nn::gather_rows(tape, {embedding_}, batch.ids) : nn::Var{std::exchange(batch.embedded, {})};
  Residual stream{nn::recompute(tape, std::move(first), std::move(embedded))};
  for (size_t i = recomputed; i < layers_.size(); ++i) {
    stream = attention_block(tape, layers_[i], i, context, stream);
    stream = mlp_block(tape, layers_[i], std::move(stream), nn::Result::kWanted);
  }
  const auto last = nn::add_rms_norm(tape, stream.branch, stream.trunk, final_norm_, config_.norm_epsilon);
  return nn::gather_rows(tape, last.out, batch.outputs);
}

Tensor Decoder::logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options) const {
  const Tensor hidden = hidden_states(tape, upload(batch, tape.room().capacity, options), options).value;
  Tensor logits = backend_.scratch(DType::kF32, hidden.rows, config_.vocabulary);
  tape.run(ops::Matmul{.a = hidden, .b = head_, .out = logits});
  return logits;
}

void Decoder::find_losses(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const {
  const nn::Targets targets = batch.targets;
  nn::cross_entropy_of_head(tape, hidden_states(tape, std::move(batch), options), head_, targets);
}

}  // namespace temper
