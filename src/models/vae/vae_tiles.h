#pragma once

#include <functional>
#include <vector>

#include "formats/image/image.h"
#include "models/vae/vae_config.h"

// diffusers' tiling: squares of Config::tile_side that overlap by a quarter, and fade into each other there.
namespace temper::vae {

// Up to this size, FLUX's VAE takes a whole image in 2 GiB of a GPU's workspace.
constexpr int64_t kMaxUntiledPixels = int64_t{1152} * 1152;

// An image or its latents in the host's memory.
struct Plane {
  Size size;
  int64_t channels = 0;
  std::vector<float> values = std::vector<float>(size.area() * channels);  // [rows, columns, channels]

  int64_t offset(int64_t x, int64_t y) const { return (y * size.width + x) * channels; }
};

// In pixels.
struct Tile {
  int64_t left = 0, top = 0;
  Size size;
};

// Row by row; a small image is one tile. A size that the VAE cannot take is an Error.
std::vector<Tile> tiles_of(const Config& config, Size image);

// A `unit` is the pixels to a side of one of a plane's elements: 1, or the reduction.
Plane cut(const Plane& whole, int64_t unit, const Tile& tile);
Plane join_tiles(const Config& config, Size image, int64_t unit,
                 const std::function<Plane(const Tile&)>& make);

}  // namespace temper::vae
