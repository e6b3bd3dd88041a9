#pragma once

#include "ops/op.h"

#define TEMPER_SAMPLE_OPS(X) X(LogitPenalty) X(Sample)

namespace temper::ops {

// For each j, with z = logits[ids[j]]: z = (z > 0 ? z / divisors[j] : z * divisors[j]) + shifts[j].
struct LogitPenalty {
  static constexpr OpInfo kInfo{"penalize", kLight};
  Tensor logits;    // f32 [1, vocabulary]
  Tensor ids;       // i32 [1, m], all different
  Tensor divisors;  // f32 [1, m]
  Tensor shifts;    // f32 [1, m]

  void describe(Signature& s) {
    s.in_out("logits", logits, kF32, {1, logits.cols});
    s.in("ids", ids, kI32, {1, ids.cols});
    s.in("divisors", divisors, kF32, ids);
    s.in("shifts", shifts, kF32, ids);
  }
  Cost cost() const { return {.skipped_bytes = 2 * (bytes_of(logits) - bytes_of(shifts))}; }
};

// The columns of Sample's settings.
enum SampleSetting { kTemperature = 0, kTopK = 1, kTopP = 2, kMinP = 3, kUniform = 4, kSampleSettings = 8 };

// Chooses a token for each row, or -1 if a logit is not finite. Tokens are taken from the likeliest down, and
// by id among equals; a temperature of 0 takes the first. Otherwise a token weighs exp((logit - the largest)
// / temperature). The first top_k stay (0 for all), then the fewest that hold top_p of their weight, then
// those that weigh min_p or more. The choice is the one at which their running weight passes `uniform` of the
// total.
struct Sample {
  static constexpr OpInfo kInfo{"sample", kLight};
  Tensor logits;    // f32 [n, vocabulary]
  Tensor settings;  // f32 [n, kSampleSettings]
  Tensor tokens;    // i32 [1, n]

  void describe(Signature& s) {
    s.in("logits", logits, kF32);
    s.in("settings", settings, kF32, {logits.rows, kSampleSettings});
    s.out("tokens", tokens, kI32, {1, logits.rows});
  }
};

}  // namespace temper::ops
