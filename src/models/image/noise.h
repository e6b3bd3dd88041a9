#pragma once

#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/random.h"

// Flow matching: at a level s, an image is (1 - s) latents + s noise.
namespace temper {

// Standard normal values, two from each of `random`'s numbers.
std::vector<float> gaussian_noise(Random& random, int64_t count);

// diffusers' FlowMatchEulerDiscreteScheduler. Its shift moves levels towards noise, perhaps more for larger
// images.
struct NoiseSchedule {
  double shift = 1;
  bool dynamic = false;  // if so, the shift's logarithm is linear in the patches, through these two points
  double base_patches = 256, base_log_shift = 0.5;
  double most_patches = 4096, most_log_shift = 1.15;

  double shifted(double level, int64_t patches) const;
  // The sampler's noise levels: falling from 1, with 0 after the last step's.
  std::vector<double> levels(int64_t steps, int64_t patches) const;
};

NoiseSchedule read_noise_schedule(const Path& file);

struct TrainingLevel {
  double level = 0;
  double weight = 1;  // of the loss
};

// `kind` is a value of --timesteps.
TrainingLevel draw_training_level(std::string_view kind, const NoiseSchedule& schedule, int64_t patches,
                                  Random& random);

}  // namespace temper
