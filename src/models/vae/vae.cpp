#include "models/vae/vae.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "models/vae/vae_network.h"
#include "models/vae/vae_tiles.h"
#include "quant/finite.h"

namespace temper {
namespace vae {

// The encoder or the decoder, prepared for some sizes.
class Coder {
 public:
  Coder(Backend& backend, const Path& folder, Direction direction, std::span<const Size> sizes)
      : backend_(backend),
        config_(read_config(folder)),
        encodes_(direction == Direction::kEncode),
        sizes_(sizes.begin(), sizes.end()) {
    std::set<Size> tile_sizes;
    for (const Size size : sizes_) {
      for (const Tile& tile : tiles_of(config_, size)) tile_sizes.insert(tile.size);
    }
    layers_ = load_layers(backend, config_, direction);
    backend.prepare([&] {
      for (const Size size : tile_sizes) through_layers(input_for(size));
    });
  }

  const Config& config() const { return config_; }

  Plane run(const Plane& input, Size image) const {
    TEMPER_ASSERT(sizes_.contains(image));
    Plane result = join_tiles(config_, image, encodes_ ? config_.reduction() : 1, [&](const Tile& tile) {
      Features x = input_for(tile.size);
      backend_.write(x.values, cut(input, input_unit(), tile).values);
      x = through_layers(std::move(x));
      return Plane{x.size, x.values.cols, backend_.read_floats(x.values)};
    });
    if (!all_finite(result.values)) {
      fail("{}: {} an image of {} x {} gave values that are not finite", config_.folder.string(),
           encodes_ ? "encoding" : "decoding", image.width, image.height);
    }
    return result;
  }

 private:
  int64_t input_unit() const { return encodes_ ? 1 : config_.reduction(); }

  Features input_for(Size tile) const {
    const Size size{tile.width / input_unit(), tile.height / input_unit()};
    return {backend_.scratch(backend_.activation_type(), size.area(),
                             encodes_ ? kColours : config_.latent_channels),
            size};
  }

  Features through_layers(Features x) const {
    for (const Layer& layer : layers_) x = layer(backend_, std::move(x));
    return x;
  }

  Backend& backend_;
  Config config_;
  bool encodes_;
  std::set<Size> sizes_;
  std::vector<Layer> layers_;
};

}  // namespace vae

VaeShape read_vae_shape(const Path& folder) {
  const vae::Config config = vae::read_config(folder);
  return {config.latent_channels, config.reduction()};
}

VaeEncoder::VaeEncoder(Backend& backend, const Path& folder, std::span<const Size> sizes)
    : coder_(std::make_unique<vae::Coder>(backend, folder, vae::Direction::kEncode, sizes)) {}

VaeEncoder::~VaeEncoder() = default;

LatentDistribution VaeEncoder::encode(const Image& image) const {
  vae::Plane pixels{image.size, vae::kColours};
  TEMPER_ASSERT(image.rgb.size() == pixels.values.size());
  std::ranges::transform(image.rgb, pixels.values.begin(),
                         [](uint8_t level) { return static_cast<float>(level) / 255 * 2 - 1; });
  const vae::Plane moments = coder_->run(pixels, image.size);

  const vae::Config& config = coder_->config();
  const int64_t channels = config.latent_channels, count = moments.size.area() * channels;
  LatentDistribution latents{std::vector<float>(count), std::vector<float>(count)};
  for (int64_t i = 0; i < count; ++i) {
    const float* const mean = &moments.values[i / channels * moments.channels + i % channels];
    latents.mean[i] = (*mean - config.shift) * config.scale;
    latents.deviation[i] = std::exp(std::clamp(mean[channels], -30.0F, 20.0F) / 2) * config.scale;
  }
  return latents;
}

VaeDecoder::VaeDecoder(Backend& backend, const Path& folder, std::span<const Size> sizes)
    : coder_(std::make_unique<vae::Coder>(backend, folder, vae::Direction::kDecode, sizes)) {}

VaeDecoder::~VaeDecoder() = default;

Image VaeDecoder::decode(std::span<const float> latents, Size size) const {
  const vae::Config& config = coder_->config();
  vae::Plane unscaled{{size.width / config.reduction(), size.height / config.reduction()},
                      config.latent_channels};
  TEMPER_ASSERT(latents.size() == unscaled.values.size());
  std::ranges::transform(latents, unscaled.values.begin(),
                         [&](float latent) { return latent / config.scale + config.shift; });
  const vae::Plane pixels = coder_->run(unscaled, size);

  Image image{size, std::vector<uint8_t>(pixels.values.size())};
  std::ranges::transform(pixels.values, image.rgb.begin(), [](float value) {
    return static_cast<uint8_t>(std::lrint(std::clamp(value / 2 + 0.5F, 0.0F, 1.0F) * 255));
  });
  return image;
}

}  // namespace temper
