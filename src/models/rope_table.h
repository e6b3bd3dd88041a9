#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace temper {

// Llama 3 slows the frequencies whose wavelength is long beside the context that it was first trained on.
struct Llama3Scaling {
  double factor = 0;
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  int64_t original_context = 0;
};

struct RopeConfig {
  double theta = 10000;
  std::optional<Llama3Scaling> llama3;
};

// Radians per position, for each of the head_size / 2 pairs.
std::vector<float> rope_frequencies(const RopeConfig& config, int64_t head_size);

// [positions, 2 * pairs], as ops::Rope wants it.
std::vector<float> rope_table(const std::vector<float>& frequencies, int64_t positions);

}  // namespace temper
