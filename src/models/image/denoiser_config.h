#pragma once

#include <array>
#include <vector>

#include "models/image/pipeline.h"
#include "models/language/tensor_names.h"

// The shape of an image transformer, and the one list of its tensors, with diffusers' names.
namespace temper {

constexpr int64_t kPatchSide = 2;  // latents
constexpr int64_t kSinusoids = 256;

// In the first layers, image and text tokens each have their own weights. FLUX's attend to each other there,
// and Z-Image's, which it calls refiners, do not.
struct DenoiserConfig {
  ImageFamily family = ImageFamily::kZImage;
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

  bool is_flux() const { return family == ImageFamily::kFlux; }
  int64_t layers() const { return paired_layers + joint_layers; }
};

// Whether a file is the config.json of one of diffusers' models.
bool is_diffusers_config(const Path& file);
// Any other class of model, and a key that Temper would not honour, is an Error.
DenoiserConfig read_denoiser_config(const Path& file);

// A layer's modules for one stream of tokens, or for both. Those that it lacks are empty.
struct BranchModules {
  enum Slot { kModulation, kQkv, kAttentionOut, kMlpIn, kMlpOut, kSlots };

  std::array<std::vector<Module>, kSlots> projections;
  Module q_norm, k_norm;
  std::array<Module, 4> norms;  // before and after attention, then before and after the MLP
};

// For the image's tokens and then the text's, or one for both.
std::vector<BranchModules> branch_modules(const DenoiserConfig& config, int64_t layer);

// The projections before and after the layers.
struct EndModules {
  enum Slot {
    kImage,
    kText,
    kTime,
    kTime2,
    kGuidance,
    kGuidance2,
    kPooled,
    kPooled2,
    kModulation,
    kOut,
    kSlots
  };

  std::array<std::vector<Module>, kSlots> projections;
  Module text_norm;
};

EndModules end_modules(const DenoiserConfig& config);

// The projections of the layers from `first` on.
std::vector<Module> layer_projections(const DenoiserConfig& config, int64_t first = 0);
// With those before and after the layers.
std::vector<Module> all_projections(const DenoiserConfig& config);

}  // namespace temper
