#include "models/vae/vae_network.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/integers.h"
#include "checkpoints/weights.h"
#include "formats/checkpoint.h"

namespace temper::vae {
namespace {

constexpr int64_t kTaps = 9;  // of a convolution

enum class Resampling {
  kNone,
  kHalve,   // a stride of 2, with padding only below and to the right
  kDouble,  // of an input in which each pixel is repeated 2 x 2
};

// The most values in a matrix of patches or of scores. Products of the larger size fill any GPU.
int64_t chunk_values(const Backend& backend) { return int64_t{1} << (backend.info().is_cpu ? 23 : 26); }

// Along one axis, the input that an output reads at tap 0, 1 or 2. It may be one beyond either end.
int64_t source_of(Resampling resampling, int64_t position, int64_t tap) {
  if (resampling == Resampling::kHalve) return 2 * position + tap;
  return resampling == Resampling::kDouble ? (position + tap + 1) / 2 - 1 : position + tap - 1;
}

// A convolution works on strips of whole rows. The input rows of a strip are copied below one pixel of zeros,
// so the same index turns every strip into a matrix of patches. Strips start on even rows.
std::vector<int32_t> patch_index(Resampling resampling, int64_t input_width, Size strip) {
  std::vector<int32_t> index(strip.area() * kTaps);
  int32_t* next = index.data();
  for (int64_t y = 0; y < strip.height; ++y) {
    for (int64_t x = 0; x < strip.width; ++x) {
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const int64_t row = source_of(resampling, y, tap / 3) - source_of(resampling, 0, 0);
        const int64_t col = source_of(resampling, x, tap % 3);
        *next++ = static_cast<int32_t>(col < 0 || col == input_width ? 0 : 1 + row * input_width + col);
      }
    }
  }
  return index;
}

// Copies the image's rows from `first` to `last` into a strip, with zeros for the one below the image.
// The one above it is only in the first strip, which finds zeros there.
void fill_strip(Backend& backend, const Features& x, int64_t first, int64_t last, const Tensor& strip) {
  const int64_t width = x.size.width;
  const auto place = [&](int64_t row, int64_t rows) {
    return strip.slice_rows(1 + (row - first) * width, rows * width).slice_cols(0, x.values.cols);
  };
  const int64_t top = std::max<int64_t>(first, 0), rows = std::min(last + 1, x.size.height) - top;
  backend.run(ops::Copy{x.values.slice_rows(top * width, rows * width), place(top, rows)});
  if (last == x.size.height) backend.run(ops::Clear{place(last, 1)});
}

// Also a 1 x 1 convolution.
struct Affine {
  Tensor weight;  // act [out, in]
  Tensor bias;    // f32 [1, out]

  void apply(Backend& backend, const Tensor& x, const Tensor& out, bool accumulate = false) const {
    backend.run(ops::Matmul{.a = x, .b = weight, .out = out, .accumulate = accumulate});
    backend.run(ops::ScaleBiasCap{out, bias});
  }

  Tensor operator()(Backend& backend, const Tensor& x) const {
    Tensor out = backend.scratch(x.type, x.rows, weight.rows);
    apply(backend, x, out);
    return out;
  }
};

// 3 x 3, padded with zeros.
struct Convolution {
  // The weight's columns are [tap row, tap column, channel], with zeros for channels up to a multiple of
  // kRowAlignment.
  Affine product;
  Resampling resampling = Resampling::kNone;

  void apply(Backend& backend, const Features& x, const Features& out, bool accumulate = false) const {
    const int64_t depth = product.weight.cols, width = out.size.width;
    const int64_t strips = ceil_div(out.size.area() * depth, chunk_values(backend));
    const int64_t step = std::min(out.size.height, round_up(ceil_div(out.size.height, strips), 2));
    const int64_t input_rows = source_of(resampling, step - 1, 2) - source_of(resampling, 0, 0) + 1;

    const Tensor index = backend.scratch(DType::kI32, 1, step * width * kTaps);
    if (!backend.in_dry_run()) backend.write(index, patch_index(resampling, x.size.width, {width, step}));
    const Tensor strip = backend.scratch(x.values.type, 1 + input_rows * x.size.width, depth / kTaps);
    backend.run(ops::Clear{strip});
    const Tensor taps = backend.scratch(x.values.type, index.cols, depth / kTaps);

    for (int64_t y = 0; y < out.size.height; y += step) {
      const int64_t rows = std::min(step, out.size.height - y), pixels = rows * width;
      fill_strip(backend, x, source_of(resampling, y, 0), source_of(resampling, y + rows - 1, 2), strip);
      backend.run(
          ops::GatherRows{strip, index.slice_cols(0, pixels * kTaps), taps.slice_rows(0, pixels * kTaps)});
      const Tensor patches{taps.buffer, taps.offset, taps.type, pixels, depth, depth};
      product.apply(backend, patches, out.values.slice_rows(y * width, pixels), accumulate);
    }
  }

  Features operator()(Backend& backend, const Features& x, std::optional<DType> type = {}) const {
    Size size = x.size;
    if (resampling == Resampling::kHalve) size = {size.width / 2, size.height / 2};
    if (resampling == Resampling::kDouble) size = {size.width * 2, size.height * 2};
    Features out{backend.scratch(type.value_or(x.values.type), size.area(), product.weight.rows), size};
    apply(backend, x, out);
    return out;
  }
};

struct Normalisation {
  Tensor weight, bias;  // f32 [1, channels]
  int64_t groups = 0;
  bool silu = true;

  Features operator()(Backend& backend, const Features& x) const {
    constexpr float kEpsilon = 1e-6F;
    Features out{backend.scratch(x.values.type, x.values.rows, x.values.cols), x.size};
    backend.run(ops::GroupNorm{x.values, weight, bias, out.values, groups, kEpsilon, silu});
    return out;
  }
};

// Adds its result to x in place.
struct ResidualBlock {
  Normalisation norm1;
  Convolution conv1;
  Normalisation norm2;
  Convolution conv2;
  std::optional<Affine> shortcut;

  Features operator()(Backend& backend, Features x) const {
    Features branch = norm1(backend, x);
    if (shortcut) x.values = (*shortcut)(backend, x.values);
    branch = conv1(backend, branch);
    branch = norm2(backend, branch);
    conv2.apply(backend, branch, x, /*accumulate=*/true);
    return x;
  }
};

// One head as wide as x, which is more than ops::Attention takes. Adds its result to x in place.
struct AttentionBlock {
  Normalisation norm;
  Affine q, k, v, out;

  Features operator()(Backend& backend, Features x) const {
    const Tensor normed = norm(backend, x).values;
    const Tensor queries = q(backend, normed), keys = k(backend, normed), values = v(backend, normed);
    const int64_t pixels = normed.rows;
    const int64_t step = ceil_div(pixels, ceil_div(pixels * pixels, chunk_values(backend)));
    for (int64_t first = 0; first < pixels; first += step) {
      const int64_t count = std::min(step, pixels - first);
      const Tensor scores = backend.scratch(DType::kF32, count, pixels);
      const Tensor weights = backend.scratch(normed.type, count, pixels);
      backend.run(ops::Matmul{.a = queries.slice_rows(first, count),
                              .b = keys,
                              .out = scores,
                              .scale = 1 / std::sqrt(static_cast<float>(normed.cols))});
      backend.run(ops::Softmax{.x = scores, .out = weights});
      backend.run(ops::Matmul{
          .layout = ops::Layout::kNN, .a = weights, .b = values, .out = normed.slice_rows(first, count)});
    }
    out.apply(backend, normed, x.values, /*accumulate=*/true);
    return x;
  }
};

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
    return weights_ ? decoded(weights_->take(name, shape)) : HostTensor{.shape = shape};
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
    const Tensor weight = place(backend_.activation_type(), outputs, kTaps * padded,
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
