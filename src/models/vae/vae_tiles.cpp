#include "models/vae/vae_tiles.h"

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"

namespace temper::vae {
namespace {

constexpr int64_t kMaxCodedSide = 16384;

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

}  // namespace

std::vector<Tile> tiles_of(const Config& config, Size image) {
  const int64_t reduction = config.reduction(), side = config.tile_side;
  for (const int64_t length : {image.width, image.height}) {
    if (length <= 0 || length > kMaxCodedSide || length % reduction != 0) {
      fail("{}: wanted an image whose sides are multiples of {}, up to {}, got {} x {}",
           config.folder.string(), reduction, kMaxCodedSide, image.width, image.height);
    }
  }
  if (image.area() <= kMaxUntiledPixels || std::max(image.width, image.height) <= side)
    return {{0, 0, image}};
  if (side % (4 * reduction) != 0) {
    fail("{}: an image of {} x {} goes in tiles, so \"sample_size\" should be a multiple of {}, but is {}",
         (config.folder / "config.json").string(), image.width, image.height, 4 * reduction, side);
  }
  std::vector<Tile> tiles;
  for (int64_t top = 0; top < image.height; top += spacing_of(config)) {
    for (int64_t left = 0; left < image.width; left += spacing_of(config))
      tiles.push_back({left, top, {std::min(side, image.width - left), std::min(side, image.height - top)}});
  }
  return tiles;
}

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

}  // namespace temper::vae
