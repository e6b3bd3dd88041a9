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

// YaRN does likewise, for the pairs that turn between `beta_slow` and `beta_fast` times in that context.
struct YarnScaling {
  double factor = 0;
  int64_t original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // the ramp's ends to whole pairs
};

// LongRoPE divides a sequence's frequencies by other numbers if it is longer than that context.
struct LongScaling {
  std::vector<float> divisors;
  int64_t original_context = 0;
};

struct RopeConfig {
  double theta = 10000;
  double linear_factor = 1;  // divides every frequency
  std::optional<Llama3Scaling> llama3;
  std::optional<YarnScaling> yarn;
  std::vector<float> divisors;  // one for each pair, or none: GGUF's rope_freqs, or LongRoPE's short factors
  std::optional<LongScaling> long_rope;
  double magnitude = 1;  // of the cosines and sines: Transformers' attention_factor
};

// Radians per position, for each of the rotated_size / 2 pairs.
std::vector<float> rope_frequencies(const RopeConfig& config, int64_t rotated_size,
                                    bool long_sequence = false);

// [positions, 2 * pairs], as ops::Rope wants it.
std::vector<float> rope_table(const std::vector<float>& frequencies, int64_t positions, double magnitude = 1);

}  // namespace temper
