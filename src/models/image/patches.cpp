#include "models/image/patches.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/integers.h"

namespace temper {
namespace {

// Calls visit(place among the latents, place among the patches).
template <class Visit>
void for_each_latent(const DenoiserConfig& config, Size grid, Visit visit) {
  constexpr int64_t kCorners = kPatchSide * kPatchSide;
  const int64_t channels = config.patch_width / kCorners;
  int64_t latent = 0;
  for (int64_t y = 0; y < grid.height * kPatchSide; ++y) {
    for (int64_t x = 0; x < grid.width * kPatchSide; ++x) {
      const int64_t patch = (y / kPatchSide * grid.width + x / kPatchSide) * config.patch_width;
      const int64_t corner = y % kPatchSide * kPatchSide + x % kPatchSide;
      for (int64_t c = 0; c < channels; ++c)
        visit(latent++,
              patch + (config.family->channels_first ? c * kCorners + corner : corner * channels + c));
    }
  }
}

// For each position below `count`, the cosines of an axis's pairs, then their sines.
std::vector<float> axis_table(int64_t size, double theta, int64_t count) {
  const int64_t pairs = size / 2;
  std::vector<float> table(count * size);
  for (int64_t i = 0; i < pairs; ++i) {
    const double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(pairs));
    for (int64_t position = 0; position < count; ++position) {
      const double angle = static_cast<double>(position) * frequency;
      table[position * size + i] = static_cast<float>(std::cos(angle));
      table[position * size + pairs + i] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace

std::vector<float> to_patches(const DenoiserConfig& config, std::span<const float> latents, Size grid) {
  TEMPER_ASSERT(std::ssize(latents) == grid.area() * config.patch_width);
  std::vector<float> patches(latents.size());
  for_each_latent(config, grid, [&](int64_t latent, int64_t patch) { patches[patch] = latents[latent]; });
  return patches;
}

std::vector<float> from_patches(const DenoiserConfig& config, std::span<const float> patches, Size grid) {
  TEMPER_ASSERT(std::ssize(patches) == grid.area() * config.patch_width);
  std::vector<float> latents(patches.size());
  for_each_latent(config, grid, [&](int64_t latent, int64_t patch) { latents[latent] = patches[patch]; });
  return latents;
}

int64_t padded_tokens(const DenoiserConfig& config, int64_t tokens) {
  return round_up(tokens, config.family->token_multiple);
}

int64_t count_tokens(const DenoiserConfig& config, const TokenLayout& layout) {
  return padded_tokens(config, layout.grid.area()) + padded_tokens(config, layout.text);
}

std::vector<float> rotation_table(const DenoiserConfig& config, const TokenLayout& layout) {
  const auto [width, height] = layout.grid;
  const int64_t text = padded_tokens(config, layout.text);
  const int64_t step = config.family->counts_text ? 1 : 0;
  const std::array counts{step * (text + 1) + 1, height, width};
  std::array<std::vector<float>, 3> axes;
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = axis_table(config.axes[i], config.rope_theta, counts[i]);

  std::vector<float> table(count_tokens(config, layout) * config.head_size);
  float* row = table.data();
  const auto add = [&](std::array<int64_t, 3> position) {
    float* cosines = row;
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t pairs = config.axes[i] / 2;
      const float* from = axes[i].data() + position[i] * config.axes[i];
      std::copy_n(from + pairs, pairs, cosines + config.head_size / 2);
      cosines = std::copy_n(from, pairs, cosines);
    }
    row += config.head_size;
  };
  for (int64_t i = 0; i < width * height; ++i) add({step * (text + 1), i / width, i % width});
  for (int64_t i = width * height; i < padded_tokens(config, width * height); ++i) add({0, 0, 0});
  for (int64_t i = 1; i <= text; ++i) add({step * i, 0, 0});
  return table;
}

}  // namespace temper
