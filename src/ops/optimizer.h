#pragma once

#include "base/integers.h"
#include "ops/op.h"

#define TEMPER_OPTIMIZER_OPS(X) X(SumOfSquares) X(AdamW)

namespace temper::ops {

// out = sum(x^2), in an order that depends only on the length.
struct SumOfSquares {
  static constexpr OpInfo kInfo{"sum_of_squares", kLight};
  Tensor x;    // f32 [1, n]
  Tensor out;  // f32 [1, 1]

  void describe(Signature& s) {
    s.in("x", x, kF32, {1, x.cols});
    s.out("out", out, kF32, {1, 1});
  }
};

constexpr int64_t kMomentBlock = 256;

// Clips and applies the gradients as PyTorch's clip_grad_norm_ and AdamW do, then clears them. If the norm is
// not finite, it only clears them.
struct AdamW {
  static constexpr OpInfo kInfo{"adamw", kLight};
  Tensor values;         // f32 [1, n]
  Tensor grads;          // like values
  Tensor first_moment;   // like values, or u8 codes
  Tensor second_moment;  // like first_moment
  // With codes, f32 [2, ceil(n / kMomentBlock)]: each block's largest magnitude, for both moments. The codes
  // are those of bitsandbytes' 8-bit Adam. Zeros here stand for moments of zero, whatever the codes.
  Tensor moment_scales;
  Tensor working;       // optional, act [1, n]: receives the new values
  Tensor norm_squared;  // f32 [1, 1]: SumOfSquares of the gradients
  float max_norm = 0;   // 0 for no clipping
  float learning_rate = 0;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  int64_t step = 1;  // counted from 1

  void describe(Signature& s) {
    const bool coded = moment_scales || first_moment.type == kU8;
    s.in_out("values", values, kF32, {1, values.cols});
    s.in_out("grads", grads, kF32, values);
    s.in_out("first_moment", first_moment, coded ? kU8 : kF32, values);
    s.in_out("second_moment", second_moment, first_moment.type, values);
    if (coded) s.in_out("moment_scales", moment_scales, kF32, {2, ceil_div(values.cols, kMomentBlock)});
    if (working)
      s.in_out("working", working, s.act, values);  // never read, but a skipped step leaves it as it is
    s.in("norm_squared", norm_squared, kF32, {1, 1});
  }
  Cost cost() const { return {.skipped_bytes = bytes_of(working)}; }
};

}  // namespace temper::ops
