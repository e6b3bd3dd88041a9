#pragma once

#include <cstdint>
#include <vector>

#include "base/files.h"

namespace temper::vae {

constexpr int64_t kColours = 3;

struct Config {
  Path folder;
  std::vector<int64_t> widths;  // channels at each resolution, from the image's down
  int64_t layers = 0;           // the encoder's residual blocks at each; the decoder has one more
  int64_t groups = 0;
  int64_t latent_channels = 0;
  int64_t tile_side = 0;  // in pixels
  float scale = 1;        // a transformer's latent is (the VAE's - shift) * scale
  float shift = 0;
  bool quant_conv = false, post_quant_conv = false, attention = false;

  int64_t reduction() const { return int64_t{1} << (widths.size() - 1); }
};

// From `folder`'s config.json, with diffusers' defaults. A key that cannot be honoured is an Error.
Config read_config(const Path& folder);

}  // namespace temper::vae
