#include "models/vae/vae_network.h"

#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"

namespace temper::vae {
namespace {

std::unique_ptr<Weights> open_half(const Path& folder, Direction direction) {
  TensorMap tensors = read_diffusers_checkpoint(folder);
  const bool encodes = direction == Direction::kEncode;
  std::erase_if(tensors, [&](const auto& entry) {
    return entry.first.starts_with(encodes ? "decoder." : "encoder.") ||
           entry.first.starts_with(encodes ? "post_quant_conv." : "quant_conv.");
  });
  return stored_weights(std::move(tensors), folder);
}

// From PyTorch's [out, in, 3, 3] to Convolution's layout.
HostTensor by_taps(const HostTensor& stored, int64_t padded) {
  constexpr int64_t kTaps = Convolution::kTaps;
  const int64_t outputs = stored.shape[0], inputs = stored.shape[1];
  const std::vector<float> from = stored.to_floats();
  std::vector<float> to(outputs * kTaps * padded);
  const float* next = from.data();
  for (int64_t out = 0; out < outputs; ++out) {
    for (int64_t in = 0; in < inputs; ++in) {
      for (int64_t tap = 0; tap < kTaps; ++tap) to[(out * kTaps + tap) * padded + in] = *next++;
    }
  }
  return HostTensor::from_floats(std::move(to), {outputs, kTaps * padded});
}

// Follows the number of channels from layer to layer.
class Assembler {
 public:
  Assembler(Backend& backend, const Config& config, Direction direction)
      : backend_(backend),
        config_(config),
        weights_(backend.counting_only() ? nullptr : open_half(config.folder, direction)) {}

  std::vector<Layer> encoder() {
    const int64_t levels = std::ssize(config_.widths);
    channels_ = kColours;
    layers_.emplace_back(convolution("encoder.conv_in", config_.widths.front()));
    for (int64_t level = 0; level < levels; ++level) {
      const std::string block = fmt::format("encoder.down_blocks.{}", level);
      for (int64_t i = 0; i < config_.layers; ++i) add_residual(block, i, config_.widths[level]);
      if (level + 1 < levels)
        layers_.emplace_back(convolution(block + ".downsamplers.0.conv", channels_, Resampling::kHalve));
    }
    add_middle("encoder.mid_block");
    add_output("encoder", 2 * config_.latent_channels,
               config_.quant_conv ? backend_.activation_type() : DType::kF32);
    if (config_.quant_conv) add_pointwise("quant_conv");
    return finish();
  }

  std::vector<Layer> decoder() {
    const int64_t levels = std::ssize(config_.widths);
    channels_ = config_.latent_channels;
    if (config_.post_quant_conv) add_pointwise("post_quant_conv");
    layers_.emplace_back(convolution("decoder.conv_in", config_.widths.back()));
    add_middle("decoder.mid_block");
    for (int64_t level = 0; level < levels; ++level) {
      const std::string block = fmt::format("decoder.up_blocks.{}", level);
      for (int64_t i = 0; i <= config_.layers; ++i)
        add_residual(block, i, config_.widths[levels - 1 - level]);
      if (level + 1 < levels)
        layers_.emplace_back(convolution(block + ".upsamplers.0.conv", channels_, Resampling::kDouble));
    }
    add_output("decoder", kColours, DType::kF32);
    return finish();
  }

 private:
  std::vector<Layer> finish() {
    if (weights_) weights_->finish();
    return std::move(layers_);
  }

  // In a dry run that only counts, the tensor has no values.
  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) const {
    return weights_ ? weights_->take(name, shape) : HostTensor{.shape = shape};
  }

  Tensor place(DType type, int64_t rows, int64_t cols, const HostTensor& values) const {
    Tensor tensor = backend_.allocate(type, rows, cols);
    if (weights_) backend_.write_weight(tensor, {values.type, {rows, cols}, values.data, values.owner});
    return tensor;
  }

  Tensor per_channel(const std::string& name, int64_t channels) const {
    return place(DType::kF32, 1, channels, take(name, {channels}));
  }

  Affine affine(const std::string& name, const std::vector<int64_t>& shape) const {
    return {place(backend_.activation_type(), shape[0], shape[1], take(name + ".weight", shape)),
            per_channel(name + ".bias", shape[0])};
  }

  Convolution convolution(const std::string& name, int64_t outputs,
                          Resampling resampling = Resampling::kNone) {
    const int64_t inputs = std::exchange(channels_, outputs), padded = round_up(inputs, kRowAlignment);
    const HostTensor stored = take(name + ".weight", {outputs, inputs, 3, 3});
    const Tensor weight = place(backend_.activation_type(), outputs, Convolution::kTaps * padded,
                                weights_ ? by_taps(stored, padded) : stored);
    return {{weight, per_channel(name + ".bias", outputs)}, resampling};
  }

  Normalisation normalisation(const std::string& name, bool silu = true) const {
    return {per_channel(name + ".weight", channels_), per_channel(name + ".bias", channels_), config_.groups,
            silu};
  }

  void add_pointwise(const std::string& name) {
    layers_.emplace_back(
        [product = affine(name, {channels_, channels_, 1, 1})](Backend& backend, const Features& x) {
          return Features{product(backend, x.values), x.size};
        });
  }

  void add_residual(const std::string& block, int64_t index, int64_t outputs) {
    const std::string name = fmt::format("{}.resnets.{}", block, index);
    ResidualBlock residual;
    if (outputs != channels_) residual.shortcut = affine(name + ".conv_shortcut", {outputs, channels_, 1, 1});
    residual.norm1 = normalisation(name + ".norm1");
    residual.conv1 = convolution(name + ".conv1", outputs);
    residual.norm2 = normalisation(name + ".norm2");
    residual.conv2 = convolution(name + ".conv2", outputs);
    layers_.emplace_back(std::move(residual));
  }

  void add_middle(const std::string& block) {
    add_residual(block, 0, channels_);
    if (config_.attention) {
      const std::string name = block + ".attentions.0.";
      const auto square = [&](const char* part) { return affine(name + part, {channels_, channels_}); };
      layers_.emplace_back(AttentionBlock{normalisation(name + "group_norm", /*silu=*/false), square("to_q"),
                                          square("to_k"), square("to_v"), square("to_out.0")});
    }
    add_residual(block, 1, channels_);
  }

  void add_output(const std::string& half, int64_t outputs, DType type) {
    layers_.emplace_back(normalisation(half + ".conv_norm_out"));
    layers_.emplace_back([last = convolution(half + ".conv_out", outputs), type](
                             Backend& backend, const Features& x) { return last(backend, x, type); });
  }

  Backend& backend_;
  const Config& config_;
  std::unique_ptr<Weights> weights_;
  int64_t channels_ = 0;
  std::vector<Layer> layers_;
};

}  // namespace

std::vector<Layer> load_layers(Backend& backend, const Config& config, Direction direction) {
  Assembler assembler(backend, config, direction);
  return direction == Direction::kEncode ? assembler.encoder() : assembler.decoder();
}

}  // namespace temper::vae
