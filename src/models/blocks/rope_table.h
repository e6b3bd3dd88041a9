#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace temper {

// Llama 3 slows the frequencies whose wavelength is long beside the context that it was first trained on.
struct Llama3Scaling {
  double factor = 0;
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  int64_t original_context = 0;

  bool operator==(const Llama3Scaling&) const = default;
};

// YaRN blends in slowed frequencies for the pairs that turn between `beta_slow` and `beta_fast` times in the
// original context.
struct YarnScaling {
  double factor = 0;
  int64_t original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // the ramp's ends to whole pairs

  bool operator==(const YarnScaling&) const = default;
};

// LongRoPE divides a sequence's frequencies by other numbers if it is longer than the original context.
struct LongScaling {
  std::vector<float> divisors;
  int64_t original_context = 0;

  bool operator==(const LongScaling&) const = default;
};

// Of a pair that does not turn, as GGUF has it.
constexpr float kUnturnedDivisor = 1e30F;

struct RopeConfig {
  double theta = 10000;
  double linear_factor = 1;  // divides every frequency
  std::optional<Llama3Scaling> llama3;
  std::optional<YarnScaling> yarn;
  std::vector<float> divisors;  // one for each pair, or none: GGUF's rope_freqs, or LongRoPE's short factors
  std::optional<LongScaling> long_rope;
  double magnitude = 1;  // of the cosines and sines: Transformers' attention_factor

  bool operator==(const RopeConfig&) const = default;
};

// Radians per position, for each of the rotated_size / 2 pairs.
std::vector<float> rope_frequencies(const RopeConfig& config, int64_t rotated_size,
                                    bool long_sequence = false);

// Llama 4's attention temperature: queries are multiplied by 1 + rate * ln(1 + floor(position / period)).
struct QueryGrowth {
  double rate = 0;
  int64_t period = 0;

  bool operator==(const QueryGrowth&) const = default;
};

// [positions, 2 * pairs], as ops::Rope wants it.
std::vector<float> rope_table(const std::vector<float>& frequencies, int64_t positions, double magnitude = 1,
                              const std::optional<QueryGrowth>& growth = {});

// RoPE on the first `size` values of each head.
struct Rotation {
  RopeConfig rope;
  int64_t size = 0;
  std::optional<QueryGrowth> growth;

  bool operator==(const Rotation&) const = default;
};

// A table on the device for each different Rotation of a model. With LongRoPE, the rows for long sequences
// follow those for the original context.
class RopeTables {
 public:
  void add(const Rotation& rotation);
  // Makes the tables serve sequences of this length.
  void allow_positions(Backend& backend, int64_t count);

  int64_t positions() const { return positions_; }
  Tensor of(const Rotation& rotation) const;

 private:
  std::vector<std::pair<Rotation, Tensor>> tables_;
  int64_t positions_ = 0;
};

}  // namespace temper
