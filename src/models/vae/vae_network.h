#pragma once

#include <functional>
#include <vector>

#include "backend/backend.h"
#include "formats/image/image.h"
#include "models/vae/vae_config.h"

// The VAE's layers. They run in the backend's workspace, and have no backward pass.
namespace temper::vae {

struct Features {
  Tensor values;  // [pixels, channels], row by row
  Size size;
};

enum class Direction { kEncode, kDecode };

// From pixels between -1 and 1 to the means and then the logarithmic variances of latents, or from latents to
// such pixels. The layers are to be applied in order.
using Layer = std::function<Features(Backend&, Features)>;

// A tensor of that direction which is missing, misshapen or left over is an Error. In a dry run that only
// counts, no file is opened.
std::vector<Layer> load_layers(Backend& backend, const Config& config, Direction direction);

}  // namespace temper::vae
