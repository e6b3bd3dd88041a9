#pragma once

#include <array>
#include <vector>

#include "models/image/image_family.h"

// The shape of an image transformer.
namespace temper {

constexpr int64_t kPatchSide = 2;  // latents
constexpr int64_t kSinusoids = 256;

// In the first layers, image and text tokens each have their own weights. FLUX's attend to each other there,
// and Z-Image's, which it calls refiners, do not.
struct DenoiserConfig {
  const ImageFamily* family = &z_image_family();
  int64_t width = 0;
  int64_t head_size = 0;
  int64_t mlp_width = 0;
  int64_t paired_layers = 0;
  int64_t joint_layers = 0;
  int64_t patch_width = 0;  // values in a patch of latents
  int64_t text_width = 0;
  int64_t pooled_width = 0;  // FLUX
  bool guided = false;       // FLUX.1 dev is told the guidance that it is to imitate
  bool normed_heads = true;
  std::array<int64_t, 3> axes{};  // values of a head that turn with a token's stream, row and column
  double rope_theta = 10000;
  double time_scale = 1000;
  float norm_epsilon = 1e-6F;

  int64_t layers() const { return paired_layers + joint_layers; }
};

// Whether a file is the config.json of one of diffusers' models.
bool is_diffusers_config(const Path& file);
// Any other class of model, and a key that Temper would not honour, is an Error.
DenoiserConfig read_denoiser_config(const Path& file);

// For ImageFamily::read_config.
constexpr int64_t kMaxDenoiserWidth = 65536;
std::array<int64_t, 3> rope_axes(const JsonFields& fields, const char* key, std::array<int64_t, 3> axes,
                                 int64_t head_size);

std::vector<Layer> layers_of(const DenoiserConfig& config);
// The projections of the layers from `first` on.
std::vector<Module> layer_projections(const DenoiserConfig& config, int64_t first = 0);
// With those before and after the layers.
std::vector<Module> all_projections(const DenoiserConfig& config);

}  // namespace temper
