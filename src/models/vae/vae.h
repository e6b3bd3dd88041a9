#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "formats/image/image.h"
#include "models/vae/vae_config.h"

// diffusers' AutoencoderKL. Latents here are the transformer's, after the configuration's shift and scale,
// and lie as [rows, columns, channels]. Sizes are those of images, and multiples of vae::Config::reduction().
namespace temper {

namespace vae {
class Coder;
}

struct LatentDistribution {
  std::vector<float> mean;
  std::vector<float> deviation;
};

// The encoder and the decoder each load their weights, and prepare the backend for these sizes and no others.
// Large images go in tiles. `folder` is a pipeline's "vae".
class VaeEncoder {
 public:
  VaeEncoder(Backend& backend, const Path& folder, std::span<const Size> sizes);

  LatentDistribution encode(const Image& image) const;

 private:
  std::shared_ptr<const vae::Coder> coder_;
};

class VaeDecoder {
 public:
  VaeDecoder(Backend& backend, const Path& folder, std::span<const Size> sizes);

  // Values that are not finite are an Error.
  Image decode(std::span<const float> latents, Size size) const;

 private:
  std::shared_ptr<const vae::Coder> coder_;
};

}  // namespace temper
