#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "formats/image/image.h"

// diffusers' AutoencoderKL. Latents here are the transformer's, after the configuration's shift and scale,
// and lie as [rows, columns, channels]. Sizes are those of images, and multiples of VaeShape::reduction.
namespace temper {

namespace vae {
class Coder;
}

struct VaeShape {
  int64_t channels = 0;   // of latents
  int64_t reduction = 0;  // pixels to a latent's side
};

// `folder` is a pipeline's "vae".
VaeShape read_vae_shape(const Path& folder);

struct LatentDistribution {
  std::vector<float> mean;
  std::vector<float> deviation;
};

// The encoder and the decoder each load their weights, and prepare the backend for these sizes and no others.
// Large images go in tiles.
class VaeEncoder {
 public:
  VaeEncoder(Backend& backend, const Path& folder, std::span<const Size> sizes);
  ~VaeEncoder();

  LatentDistribution encode(const Image& image) const;

 private:
  std::unique_ptr<vae::Coder> coder_;
};

class VaeDecoder {
 public:
  VaeDecoder(Backend& backend, const Path& folder, std::span<const Size> sizes);
  ~VaeDecoder();

  // Values that are not finite are an Error.
  Image decode(std::span<const float> latents, Size size) const;

 private:
  std::unique_ptr<vae::Coder> coder_;
};

}  // namespace temper
