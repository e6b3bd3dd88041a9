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

  Operands operands() { return {{"x", &x}, {"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const {
    c.want(x, DType::kF32, 1, x.cols);
    c.want(out, DType::kF32, 1, 1);
  }
  Cost cost() const { return {}; }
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

  Operands operands() {
    return {{"values", &values, kReadWrite},
            {"grads", &grads, kReadWrite},
            {"first_moment", &first_moment, kReadWrite},
            {"second_moment", &second_moment, kReadWrite},
            {"moment_scales", &moment_scales, kReadWrite},
            {"working", &working, kReadWrite},  // a skipped step leaves it alone
            {"norm_squared", &norm_squared}};
  }
  void check(const ShapeCheck& c) const {
    c.want(values, DType::kF32, 1, values.cols);
    c.want(grads, DType::kF32, values);
    const bool coded = moment_scales || first_moment.type == DType::kU8;
    c.want(first_moment, coded ? DType::kU8 : DType::kF32, values);
    c.want(second_moment, first_moment.type, values);
    if (coded) c.want(moment_scales, DType::kF32, 2, ceil_div(values.cols, kMomentBlock));
    c.want(norm_squared, DType::kF32, 1, 1);
    if (working) c.want(working, c.act, values);
  }
  // `working` is never read.
  Cost cost() const { return {.skipped_bytes = bytes_of(working)}; }
};

}  // namespace temper::ops
