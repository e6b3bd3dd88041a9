#pragma once

#include "ops/op.h"

#define TEMPER_NORM_OPS(X) X(RmsNorm) X(RmsNormBackward) X(GroupNorm)

namespace temper::ops {

// s = x + residual, as rounded to act; out = s / sqrt(mean(s^2) + epsilon) * weight, row by row.
struct RmsNorm {
  static constexpr OpInfo kInfo{"rms_norm", kLight};
  Tensor x;         // act [n, width]
  Tensor residual;  // like x; optional
  Tensor weight;    // f32 [1, width]
  Tensor sum;       // s; given exactly when `residual` is
  Tensor out;       // like x
  float epsilon = 0;

  Operands operands() {
    return {{"x", &x},
            {"residual", &residual},
            {"weight", &weight},
            {"sum", &sum, kWrite},
            {"out", &out, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    c.want(x, c.act);
    c.want(weight, DType::kF32, 1, x.cols);
    c.want(out, c.act, x);
    if (!residual && !sum) return;
    c.want(residual, c.act, x);
    c.want(sum, c.act, x);
  }
  Cost cost() const { return {}; }
};

// The gradient of s, which is that of both x and residual.
struct RmsNormBackward {
  static constexpr OpInfo kInfo{"rms_norm_backward", kLight};
  Tensor sum;       // s
  Tensor weight;    // f32 [1, width]
  Tensor grad_out;  // like s
  Tensor grad_sum;  // optional: what s's other users contribute
  Tensor grad_x;    // like s
  float epsilon = 0;

  Operands operands() {
    return {{"sum", &sum},
            {"weight", &weight},
            {"grad_out", &grad_out},
            {"grad_sum", &grad_sum},
            {"grad_x", &grad_x, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    c.want(sum, c.act);
    c.want(weight, DType::kF32, 1, sum.cols);
    c.want(grad_out, c.act, sum);
    c.want(grad_x, c.act, sum);
    if (grad_sum) c.want(grad_sum, c.act, sum);
  }
  Cost cost() const { return {}; }
};

// Normalises each of `groups` equal ranges of channels to mean 0 and variance 1 over all pixels, and then
// applies the weight, the bias and perhaps SiLU.
struct GroupNorm {
  static constexpr OpInfo kInfo{"group_norm", kLight};
  Tensor x;       // act [pixels, channels]
  Tensor weight;  // f32 [1, channels]
  Tensor bias;    // like weight
  Tensor out;     // like x
  int64_t groups = 0;
  float epsilon = 0;
  bool silu = false;

  Operands operands() { return {{"x", &x}, {"weight", &weight}, {"bias", &bias}, {"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const {
    c.want(x, c.act);
    c.want(weight, DType::kF32, 1, x.cols);
    c.want(bias, DType::kF32, 1, x.cols);
    c.want(out, c.act, x);
    if (groups <= 0 || x.cols % groups != 0) c.refuse("x {} is not made of {} equal groups", {x, groups});
  }
  Cost cost() const { return {}; }
};

}  // namespace temper::ops
