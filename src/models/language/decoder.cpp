// The decoder's forward pass over whole sequences. The tape derives the backward pass from it.

#include "models/language/decoder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "nn/gated_mlp.h"

namespace temper {

// The residual stream is branch + trunk. The norm that reads it next does the addition, unless the branch's
// last product has, which costs a library's products less.
struct Decoder::Residual {
  nn::Var branch;
  nn::Var trunk;  // may be empty

  // `add` makes the branch, plus what it is given. With `output_norm`, the branch goes through that.
  template <class Add>
  static Residual of(nn::Tape& tape, const nn::Var& trunk, const Tensor& output_norm, float epsilon,
                     Add add) {
    if (output_norm) return {nn::add_rms_norm(tape, add(nn::Var()), {}, output_norm, epsilon).out, trunk};
    return tape.backend().has_matmul_library() ? Residual{add(trunk)} : Residual{add(nn::Var()), trunk};
  }
};

float Decoder::embedding_scale() const {
  return config_.family.scaled_embeddings ? std::sqrt(static_cast<float>(config_.width)) : 1;
}

nn::Var Decoder::embed(nn::Tape& tape, const Tensor& ids, Tensor embedded) const {
  return ids ? nn::embed(tape, embedding(), ids, embedding_scale()) : nn::Var{std::move(embedded)};
}

Tensor Decoder::rope_table_of(size_t layer) const {
  const auto index = static_cast<int64_t>(layer);
  if (!config_.is_rotated(index)) return {};
  return config_.is_windowed(index) && window_rope_table_ ? window_rope_table_ : rope_table_;
}

ops::Attention Decoder::attention_of(size_t layer, const KeyRanges& ranges) const {
  const double divisor =
      config_.query_scalar > 0 ? config_.query_scalar : static_cast<double>(config_.head_size);
  const bool windowed = config_.is_windowed(static_cast<int64_t>(layer));
  return {.key_begin = ranges.begin_for(windowed),
          .key_end = ranges.end,
          .head_size = config_.head_size,
          .scale = 1 / std::sqrt(static_cast<float>(divisor)),
          .soft_cap = config_.attention_cap,
          .most_keys = windowed && ranges.window_begin ? std::min(ranges.most_keys, config_.window)
                                                       : ranges.most_keys};
}

Decoder::Residual Decoder::attention_block(nn::Tape& tape, const DecoderLayer& layer,
                                           const ops::Rope& rotation, const ops::Attention& pattern,
                                           const Residual& input) const {
  const float epsilon = config_.norm_epsilon;
  const auto normed = nn::add_rms_norm(tape, input.branch, input.trunk, layer.attention_norm, epsilon);
  nn::Var qkv = nn::linear(tape, layer.qkv, normed.out);
  if (layer.q_norm) qkv = nn::norm_heads(tape, qkv, layer.columns, layer.q_norm, layer.k_norm, epsilon);
  if (rotation.table) qkv = nn::rope_in_place(tape, qkv, layer.columns, rotation);
  const nn::Var attended = nn::attention(tape, qkv, layer.columns, pattern);
  return Residual::of(tape, normed.sum, layer.attention_output_norm, epsilon, [&](const nn::Var& addend) {
    return nn::linear(tape, layer.attention_out, attended, addend);
  });
}

Decoder::Residual Decoder::mlp_block(nn::Tape& tape, const DecoderLayer& layer, Residual input,
                                     nn::Result result) const {
  const auto normed = nn::add_rms_norm(tape, input.branch, input.trunk, layer.mlp_norm, config_.norm_epsilon);
  input = {};
  if (layer.mlp_output_norm) result = nn::Result::kWanted;  // by that norm's backward step
  return Residual::of(
      tape, normed.sum, layer.mlp_output_norm, config_.norm_epsilon, [&](const nn::Var& addend) {
        return nn::gated_mlp(tape, layer.gate_up, layer.down, config_.activation, normed.out, addend, result);
      });
}

Tensor Decoder::through_layer(nn::Tape& tape, const DecoderLayer& layer, size_t index,
                              const Tensor& positions, const KeyRanges& ranges, const Tensor& x) const {
  const ops::Rope rotation{
      .table = rope_table_of(index), .positions = positions, .head_size = config_.head_size};
  const Residual output =
      mlp_block(tape, layer, attention_block(tape, layer, rotation, attention_of(index, ranges), {{x}}),
                nn::Result::kWanted);
  return (output.trunk.value ? nn::add_in_place(tape, output.branch, output.trunk) : output.branch).value;
}

nn::Var Decoder::hidden_states(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const {
  const auto attend = [this, positions = batch.positions, ranges = batch.ranges.front(),
                       segments = batch.segments, longest = options.longest_row](
                          nn::Tape& on, const DecoderLayer& layer, size_t i, const Residual& x) {
    ops::Attention pattern = attention_of(i, ranges);
    if (!ranges.window_begin || !config_.is_windowed(static_cast<int64_t>(i))) {
      pattern.segments = segments;
      pattern.longest = longest;
    }
    return attention_block(
        on, layer, {.table = rope_table_of(i), .positions = positions, .head_size = config_.head_size},
        pattern, x);
  };
  nn::RecomputedLayers first = first_layers(tape.recording() ? options.recomputed_layers : 0);
  const size_t recomputed = first.weights.size();
  first.parking = options.parking;
  first.forward = [this, attend](nn::Tape& inner, size_t i, const Tensor& block, const nn::Var& x,
                                 nn::Result result) {
    const auto layer = arrived(i, block);
    if (inner.recording()) inner.record([layer](nn::Tape&) {});  // the later steps refer to it
    const Residual output = mlp_block(inner, *layer, attend(inner, *layer, i, {x}), result);
    return output.trunk.value ? nn::add_in_place(inner, output.branch, output.trunk) : output.branch;
  };

  nn::Var embedded = embed(tape, batch.ids, std::exchange(batch.embedded, {}));
  Residual stream{nn::recompute(tape, std::move(first), std::move(embedded))};
  for (size_t i = recomputed; i < layers_.size(); ++i) {
    stream = attend(tape, layers_[i], i, stream);
    stream = mlp_block(tape, layers_[i], std::move(stream), nn::Result::kWanted);
  }
  const auto last = nn::add_rms_norm(tape, stream.branch, stream.trunk, final_norm_, config_.norm_epsilon);
  return nn::gather_rows(tape, last.out, batch.outputs);
}

Tensor Decoder::logits(nn::Tape& tape, const TokenBatch& batch, const PassOptions& options) const {
  const Tensor hidden = hidden_states(tape, upload(batch, tape.layout().capacity, options), options).value;
  Tensor logits = backend_.scratch(DType::kF32, hidden.rows, config_.vocabulary);
  tape.run(ops::Matmul{.a = hidden, .b = head().working, .out = logits});
  if (config_.logit_cap > 0) tape.run(ops::ScaleBiasCap{.x = logits, .soft_cap = config_.logit_cap});
  return logits;
}

void Decoder::find_losses(nn::Tape& tape, DeviceBatch batch, const PassOptions& options) const {
  const nn::Targets targets = batch.targets;
  nn::cross_entropy_of_head(tape, hidden_states(tape, std::move(batch), options), head(), config_.logit_cap,
                            targets);
}

}  // namespace temper
