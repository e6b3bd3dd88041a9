#pragma once

#include <cstdint>
#include <span>

#include "base/random.h"

namespace temper {

// Applied in this order, as Transformers does.
struct SamplingOptions {
  double temperature = 0.7;  // 0 takes the likeliest token
  int64_t top_k = 0;         // 0 for no limit
  double top_p = 0.95;
  uint64_t seed = 0;
};

class Sampler {
 public:
  explicit Sampler(const SamplingOptions& options) : options_(options), random_(options.seed) {}

  // Logits that are not finite are an Error.
  int32_t choose(std::span<const float> logits);

 private:
  SamplingOptions options_;
  Random random_;
};

}  // namespace temper
