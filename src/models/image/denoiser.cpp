// The forward pass of Z-Image and of FLUX. The tape derives the backward pass from it.

#include "models/image/denoiser.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "nn/embedding.h"
#include "nn/gated_mlp.h"
#include "nn/modulation.h"
#include "nn/norm.h"
#include "nn/recompute.h"

namespace temper {
namespace {

ops::Modulate layer_norm() { return {.norm = ops::Norm::kLayer, .epsilon = 1e-6F}; }

std::vector<float> sinusoids(double time) {
  constexpr int64_t kHalf = kSinusoids / 2;
  std::vector<float> values(kSinusoids);
  for (int64_t i = 0; i < kHalf; ++i) {
    const double angle = time * std::pow(10000, -static_cast<double>(i) / kHalf);
    values[i] = static_cast<float>(std::cos(angle));
    values[kHalf + i] = static_cast<float>(std::sin(angle));
  }
  return values;
}

}  // namespace

// What the layers of one pass share. The image's tokens come first in both models, since attention knows them
// only by their rotation.
class Denoiser::Pass {
 public:
  using enum BranchModules::Slot;

  Pass(const Denoiser& model, nn::Tape& tape, const DenoiserInput& input, int64_t most_tokens)
      : model_(model), config_(model.config_), image_tokens_(padded_tokens(config_, input.grid.area())) {
    Backend& backend = tape.backend();
    const int64_t tokens = count_tokens(config_, input.layout());
    table_ = backend.scratch(DType::kF32, tokens, config_.head_size);
    if (!backend.in_dry_run()) backend.write(table_, rotation_table(config_, input.layout()));
    std::vector<int32_t> counting(tokens);
    std::iota(counting.begin(), counting.end(), 0);
    positions_ = upload(backend, counting);
    zeros_ = upload(backend, std::vector<int32_t>(tokens));
    all_ = span_of(backend, 0, tokens, most_tokens);
    if (!config_.is_flux()) {
      image_ = span_of(backend, 0, image_tokens_, most_tokens);
      text_ = span_of(backend, image_tokens_, tokens - image_tokens_, 0);
    }
    condition_ = condition(tape, input);
  }

  nn::Var embed(nn::Tape& tape, const DenoiserInput& input) const {
    const int64_t patches = input.grid.area();
    const nn::Var image = upload(tape, {DType::kF32, {patches, config_.patch_width}, input.patches.data()});
    nn::Var text = upload(tape, input.prompt.tokens);
    if (model_.text_norm_)
      text = nn::add_rms_norm(tape, text, {}, model_.text_norm_, config_.norm_epsilon).out;

    const Tensor x = tape.activation(table_.rows, config_.width);
    const auto fill = [&](const Tensor& rows, EndModules::Slot slot, const nn::Var& from, const Tensor& pad) {
      const int64_t count = from.value.rows;
      tape.run(ops::Copy{end(tape, slot, from).value, rows.slice_rows(0, count)});
      if (const int64_t rest = rows.rows - count; rest > 0)
        tape.run(ops::GatherRows{pad, zeros_.slice_cols(0, rest), rows.slice_rows(count, rest)});
    };
    fill(x.slice_rows(0, image_tokens_), EndModules::kImage, image, model_.image_pad_);
    fill(x.slice_rows(image_tokens_, x.rows - image_tokens_), EndModules::kText, text, model_.text_pad_);
    return {x};
  }

  nn::Var through(nn::Tape& tape, const Layer& layer, const nn::Var& x) const {
    const Branch& first = layer.branches.front();
    if (layer.branches.size() == 1)
      return config_.is_flux() ? single(tape, first, x) : z_image(tape, first, x, all_);
    const auto parts = nn::split_rows(tape, x, image_tokens_);
    if (config_.is_flux()) return nn::join_rows(tape, paired(tape, layer, parts));
    return nn::join_rows(
        tape, {z_image(tape, first, parts[0], image_), z_image(tape, layer.branches[1], parts[1], text_)});
  }

  nn::Var read_out(nn::Tape& tape, const nn::Var& x, int64_t patches) const {
    const nn::Var image = nn::split_rows(tape, x, patches)[0];
    const nn::Var by = end(tape, EndModules::kModulation,
                           config_.is_flux() ? nn::copy_of(tape, condition_) : silu(tape, condition_));
    return end(tape, EndModules::kOut,
               nn::modulate(tape, image, {by, 0, config_.is_flux() ? 1 : -1}, layer_norm()));
  }

 private:
  // Tokens that all see each other.
  struct Span {
    int64_t first = 0;
    Tensor key_end;
    Tensor segments;
    int64_t longest = 0;
  };

  static Tensor upload(Backend& backend, const std::vector<int32_t>& values) {
    Tensor tensor = backend.scratch(DType::kI32, 1, std::ssize(values));
    backend.write(tensor, values);
    return tensor;
  }

  static nn::Var upload(nn::Tape& tape, const HostTensor& matrix) {
    const Tensor tensor = tape.activation(matrix.shape[0], matrix.shape[1]);
    tape.backend().write(tensor, matrix.type, matrix.data);
    return {tensor};
  }

  // With a bound on the count, attention may use a vendor's library.
  static Span span_of(Backend& backend, int64_t first, int64_t count, int64_t bound) {
    const auto end = static_cast<int32_t>(count);
    return {first, upload(backend, std::vector(count, end)), bound > 0 ? upload(backend, {0, end}) : Tensor(),
            bound};
  }

  static nn::Var silu(nn::Tape& tape, const nn::Var& x) {
    return nn::activate(tape, x, ops::Activation::kSilu);
  }

  nn::Var end(nn::Tape& tape, int slot, const nn::Var& x) const {
    return nn::linear(tape, model_.end_[slot], x);
  }

  // What each layer's modulation is made from.
  nn::Var condition(nn::Tape& tape, const DenoiserInput& input) const {
    const auto embedded = [&](EndModules::Slot slot, const HostTensor& row) {
      return end(tape, slot + 1, silu(tape, end(tape, slot, upload(tape, row))));
    };
    const auto waves = [&](double time) {
      return HostTensor::from_floats(sinusoids(time * config_.time_scale), {1, kSinusoids});
    };
    if (!config_.is_flux()) return embedded(EndModules::kTime, waves(1 - input.level));
    nn::Var sum = embedded(EndModules::kTime, waves(input.level));
    if (config_.guided)
      sum = nn::add_in_place(tape, sum, embedded(EndModules::kGuidance, waves(input.guidance)));
    return silu(tape, nn::add_in_place(tape, sum, embedded(EndModules::kPooled, input.prompt.pooled)));
  }

  nn::Var modulation(nn::Tape& tape, const Branch& branch) const {
    return nn::linear(tape, branch.linears[kModulation], nn::copy_of(tape, condition_));
  }

  nn::QkvColumns columns() const {
    const int64_t width = config_.width;
    return {{0, width}, {width, width}, {2 * width, width}};
  }

  nn::Var qkv_of(nn::Tape& tape, const Branch& branch, const nn::Var& x) const {
    nn::Var qkv = nn::linear(tape, branch.linears[kQkv], x);
    if (!branch.q_norm) return qkv;
    return nn::norm_heads(tape, qkv, columns(), branch.q_norm, branch.k_norm,
                          config_.is_flux() ? 1e-6F : 1e-5F);
  }

  nn::Var attend(nn::Tape& tape, const nn::Var& qkv, const Span& span) const {
    const int64_t count = qkv.value.rows;
    const nn::Var rotated = nn::rope_in_place(tape, qkv, columns(),
                                              {.table = table_.slice_rows(span.first, count),
                                               .positions = positions_.slice_cols(0, count),
                                               .head_size = config_.head_size,
                                               .pairing = ops::Pairing::kAdjacent});
    return nn::attention(tape, rotated, columns(),
                         {.key_begin = zeros_.slice_cols(0, count),
                          .key_end = span.key_end,
                          .head_size = config_.head_size,
                          .scale = 1 / std::sqrt(static_cast<float>(config_.head_size)),
                          .segments = span.segments,
                          .longest = span.longest,
                          .causal = false});
  }

  // The vectors are the scale and the gate of attention, then of the MLP. Without them, both factors are 1.
  nn::Var z_image(nn::Tape& tape, const Branch& branch, nn::Var x, const Span& span) const {
    const bool modulated = !branch.linears[kModulation].projections.empty();
    const nn::Var by = modulated ? modulation(tape, branch) : nn::Var{model_.no_modulation_};
    const auto normed = [&](int64_t i, const nn::Var& y, const nn::Var& addend) {
      return nn::modulate(tape, y, {by, i},
                          {.weight = branch.norms[i],
                           .norm = ops::Norm::kRms,
                           .factor = modulated && addend.value ? ops::Factor::kTanh : ops::Factor::kOnePlus,
                           .epsilon = config_.norm_epsilon},
                          addend);
    };
    nn::Var y = qkv_of(tape, branch, normed(0, x, {}));
    y = nn::linear(tape, branch.linears[kAttentionOut], attend(tape, y, span));
    x = normed(1, y, x);
    y = nn::gated_mlp(tape, branch.linears[kMlpIn], branch.linears[kMlpOut], ops::Activation::kSilu,
                      normed(2, x, {}), {}, nn::Result::kWanted);
    return normed(3, y, x);
  }

  // FLUX's vectors come in threes: shift, scale and gate.
  static nn::Var flux_normed(nn::Tape& tape, const nn::Var& x, const nn::Var& by, int64_t first) {
    return nn::modulate(tape, x, {by, first + 1, first}, layer_norm());
  }

  static nn::Var flux_gated(nn::Tape& tape, const nn::Var& x, const nn::Var& y, const nn::Var& by,
                            int64_t first) {
    return nn::modulate(tape, y, {by, first + 2}, {.factor = ops::Factor::kPlain}, x);
  }

  static nn::Var flux_mlp(nn::Tape& tape, const Branch& branch, const nn::Var& x, const nn::Var& beside) {
    const nn::Var hidden = nn::linear(tape, branch.linears[kMlpIn], x);
    return nn::linear(tape, branch.linears[kMlpOut],
                      nn::activate(tape, hidden, ops::Activation::kGeluTanh, beside));
  }

  std::array<nn::Var, 2> paired(nn::Tape& tape, const Layer& layer, std::array<nn::Var, 2> x) const {
    std::array<nn::Var, 2> by;
    std::array<nn::Var, 2> y;
    for (size_t i = 0; i < x.size(); ++i) {
      by[i] = modulation(tape, layer.branches[i]);
      y[i] = qkv_of(tape, layer.branches[i], flux_normed(tape, x[i], by[i], 0));
    }
    const nn::Var qkv = nn::join_rows(tape, std::exchange(y, {}));
    y = nn::split_rows(tape, attend(tape, qkv, all_), image_tokens_);
    for (size_t i = 0; i < x.size(); ++i) {
      const Branch& branch = layer.branches[i];
      x[i] = flux_gated(tape, x[i], nn::linear(tape, branch.linears[kAttentionOut], y[i]), by[i], 0);
      x[i] = flux_gated(tape, x[i], flux_mlp(tape, branch, flux_normed(tape, x[i], by[i], 3), {}), by[i], 3);
    }
    return x;
  }

  // Attention and the MLP read the same input, and share their last projection.
  nn::Var single(nn::Tape& tape, const Branch& branch, const nn::Var& x) const {
    const nn::Var by = modulation(tape, branch);
    const nn::Var normed = flux_normed(tape, x, by, 0);
    const nn::Var attended = attend(tape, qkv_of(tape, branch, normed), all_);
    const nn::Var again = tape.layout().margin > 0 ? nn::copy_of(tape, normed) : normed;
    return flux_gated(tape, x, flux_mlp(tape, branch, again, attended), by, 0);
  }

  const Denoiser& model_;
  const DenoiserConfig& config_;
  int64_t image_tokens_;  // with their padding
  Tensor table_, positions_, zeros_;
  Span all_, image_, text_;
  nn::Var condition_;
};

nn::Var Denoiser::predict(nn::Tape& tape, const DenoiserInput& input, const DenoiserOptions& options) const {
  const auto pass = std::make_shared<const Pass>(*this, tape, input, options.most_tokens);
  const auto apart = [&](size_t begin, size_t end) {
    nn::RecomputedLayers layers{.parking = options.parking};
    for (size_t i = begin; i < end; ++i) layers.weights.push_back(layers_[i].block);
    layers.forward = [this, pass, begin](nn::Tape& inner, size_t i, const Tensor& block, const nn::Var& x,
                                         nn::Result) {
      const auto layer = arrived(layers_, placement_.streamed_layers, begin + i, block);
      if (inner.recording()) inner.record([layer](nn::Tape&) {});  // the later steps refer to it
      return pass->through(inner, *layer, x);
    };
    return layers;
  };
  // No gradient goes back through the layers before the first that is adapted.
  const size_t recomputed =
      std::max(tape.recording() ? options.recomputed_layers : 0, placement_.streamed_layers);
  size_t frozen = 0;
  while (frozen < recomputed && !layers_[frozen].is_adapted()) ++frozen;

  nn::Tape forgetful = make_tape(false);
  nn::Var x = nn::recompute(forgetful, apart(0, frozen), pass->embed(tape, input));
  x = nn::recompute(tape, apart(frozen, recomputed), std::move(x));
  for (size_t i = recomputed; i < layers_.size(); ++i) x = pass->through(tape, layers_[i], x);
  return pass->read_out(tape, x, input.grid.area());
}

}  // namespace temper
