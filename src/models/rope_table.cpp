#include "models/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace temper {

// Models were trained with frequencies and angles rounded to f32, so they are rounded at the same points
// here.
std::vector<float> rope_frequencies(const RopeConfig& config, int64_t head_size) {
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < head_size / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
    double frequency = 1.0F / static_cast<float>(std::pow(config.theta, double{exponent}));
    if (const auto& scaling = config.llama3) {
      const double turns =
          static_cast<double>(scaling->original_context) * frequency / (2 * std::numbers::pi);
      const double kept = std::clamp((turns - scaling->low_frequency_factor) /
                                         (scaling->high_frequency_factor - scaling->low_frequency_factor),
                                     0.0, 1.0);
      frequency *= kept + (1 - kept) / scaling->factor;
    }
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

std::vector<float> rope_table(const std::vector<float>& frequencies, int64_t positions) {
  const int64_t pairs = std::ssize(frequencies);
  std::vector<float> table(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      table[position * 2 * pairs + pair] = std::cos(angle);
      table[position * 2 * pairs + pairs + pair] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace temper
