#pragma once

#include <span>
#include <vector>

#include "formats/image/image.h"
#include "models/image/denoiser_config.h"

// An image's latents as a transformer's tokens, and where the tokens lie.
namespace temper {

// Latents are [rows, columns, channels], and patches [rows of the grid, its columns, patch_width].
std::vector<float> to_patches(const DenoiserConfig& config, std::span<const float> latents, Size grid);
std::vector<float> from_patches(const DenoiserConfig& config, std::span<const float> patches, Size grid);

// The tokens of a pass: the image's, then the text's. Z-Image pads each part with a learnt token.
struct TokenLayout {
  Size grid;         // of patches
  int64_t text = 0;  // a prompt's own tokens

  auto operator<=>(const TokenLayout&) const = default;
};

int64_t padded_tokens(const DenoiserConfig& config, int64_t tokens);
int64_t count_tokens(const DenoiserConfig& config, const TokenLayout& layout);  // with the padding

// ops::Rope's table, with a row for each token.
std::vector<float> rotation_table(const DenoiserConfig& config, const TokenLayout& layout);

}  // namespace temper
