#include "models/vae/vae.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "base/error.h"
#include "base/integers.h"
#include "models/vae/vae_network.h"
#include "quant/host_tensor.h"

namespace temper {
namespace vae {
namespace {

constexpr int64_t kMaxCodedSide = 16384;
// Up to this size, FLUX's VAE takes a whole image in 2 GiB of a GPU's workspace.
constexpr int64_t kMaxUntiledPixels = int64_t{1152} * 1152;

// An image or its latents in the host's memory.
struct Plane {
  Size size;
  int64_t channels = 0;
  std::vector<float> values = std::vector<float>(size.area() * channels);  // [rows, columns, channels]

  int64_t offset(int64_t x, int64_t y) const { return (y * size.width + x) * channels; }
};

// diffusers' tiles are squares of Config::tile_side that overlap by a quarter, and fade into each other
// there. Places and sizes are in pixels.
struct Tile {
  int64_t left = 0, top = 0;
  Size size;
};

int64_t overlap_of(const Config& config) { return config.tile_side / 4; }
int64_t spacing_of(const Config& config) { return config.tile_side - overlap_of(config); }

// The start of `tile` fades in from the end of its neighbour, which is above it or else to its left.
void fade_in(Plane& tile, const Plane& neighbour, bool is_above, int64_t overlap) {
  const auto length = [&](const Plane& plane) { return is_above ? plane.size.height : plane.size.width; };
  const int64_t extent = std::min({length(tile), length(neighbour), overlap});
  const int64_t skipped = length(neighbour) - extent;
  for (int64_t y = 0; y < (is_above ? extent : tile.size.height); ++y) {
    for (int64_t x = 0; x < (is_above ? tile.size.width : extent); ++x) {
      const float share = static_cast<float>(is_above ? y : x) / static_cast<float>(extent);
      const float* const from =
          &neighbour.values[is_above ? neighbour.offset(x, skipped + y) : neighbour.offset(skipped + x, y)];
      float* const to = &tile.values[tile.offset(x, y)];
      for (int64_t c = 0; c < tile.channels; ++c) to[c] = from[c] * (1 - share) + to[c] * share;
    }
  }
}

// Row by row; a small image is one tile. A size that the VAE cannot take is an Error.
std::vector<Tile> tiles_of(const Config& config, Size image) {
  const int64_t reduction = config.reduction(), side = config.tile_side;
  for (const int64_t length : {image.width, image.height}) {
    if (length <= 0 || length > kMaxCodedSide || length % reduction != 0) {
      fail("{}: wanted an image whose sides are multiples of {}, up to {}, got {} x {}", config.folder,
           reduction, kMaxCodedSide, image.width, image.height);
    }
  }
  if (image.area() <= kMaxUntiledPixels || std::max(image.width, image.height) <= side)
    return {{0, 0, image}};
  if (side % (4 * reduction) != 0) {
    fail("{}: an image of {} x {} goes in tiles, so \"sample_size\" should be a multiple of {}, but is {}",
         config.folder / "config.json", image.width, image.height, 4 * reduction, side);
  }
  std::vector<Tile> tiles;
  for (int64_t top = 0; top < image.height; top += spacing_of(config)) {
    for (int64_t left = 0; left < image.width; left += spacing_of(config))
      tiles.push_back({left, top, {std::min(side, image.width - left), std::min(side, image.height - top)}});
  }
  return tiles;
}

// A `unit` is the pixels to a side of one of a plane's elements: 1, or the reduction.
Plane cut(const Plane& whole, int64_t unit, const Tile& tile) {
  Plane part{{tile.size.width / unit, tile.size.height / unit}, whole.channels};
  for (int64_t y = 0; y < part.size.height; ++y) {
    std::copy_n(&whole.values[whole.offset(tile.left / unit, tile.top / unit + y)],
                part.size.width * part.channels, &part.values[part.offset(0, y)]);
  }
  return part;
}

// As in diffusers, a tile fades in from neighbours that have themselves been blended.
Plane join_tiles(const Config& config, Size image, int64_t unit,
                 const std::function<Plane(const Tile&)>& make) {
  const std::vector<Tile> tiles = tiles_of(config, image);
  if (tiles.size() == 1) return make(tiles.front());
  const int64_t overlap = overlap_of(config) / unit, kept = spacing_of(config) / unit;
  std::vector<Plane> latest(ceil_div(image.width, spacing_of(config)));  // in each column
  Plane whole;
  for (const Tile& tile : tiles) {
    const int64_t column = tile.left / spacing_of(config);
    Plane part = make(tile);
    if (tile.top > 0) fade_in(part, latest[column], /*is_above=*/true, overlap);
    if (column > 0) fade_in(part, latest[column - 1], /*is_above=*/false, overlap);
    if (whole.values.empty()) whole = {{image.width / unit, image.height / unit}, part.channels};
    for (int64_t y = 0; y < std::min(kept, part.size.height); ++y) {
      std::copy_n(&part.values[part.offset(0, y)], std::min(kept, part.size.width) * part.channels,
                  &whole.values[whole.offset(tile.left / unit, tile.top / unit + y)]);
    }
    latest[column] = std::move(part);
  }
  return whole;
}

}  // namespace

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
      fail("{}: {} an image of {} x {} gave values that are not finite", config_.folder,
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

VaeEncoder::VaeEncoder(Backend& backend, const Path& folder, std::span<const Size> sizes)
    : coder_(std::make_shared<vae::Coder>(backend, folder, vae::Direction::kEncode, sizes)) {}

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
    : coder_(std::make_shared<vae::Coder>(backend, folder, vae::Direction::kDecode, sizes)) {}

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
