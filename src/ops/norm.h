#pragma once

#include "ops/fp8.h"

#define TEMPER_NORM_OPS(X) X(RmsNorm) X(RmsNormBackward) X(GroupNorm) X(Modulate) X(ModulateBackward)

namespace temper::ops {

// The RMS norm that some families apply to a block's branch before it joins the residual stream.
struct BranchNorm {
  Tensor weight;  // f32 [1, width]; without it the branch is left as it is
  float epsilon = 0;
};

// s = sum_scale * (branch_norm(x) + residual), as rounded to act, or x if there is no residual. Row by row,
// out = s / sqrt(mean(s^2) + epsilon) * weight + addend.
struct RmsNorm {
  static constexpr OpInfo kInfo{"rms_norm", kLight};
  Tensor x;         // act [n, width]
  Tensor residual;  // like x; optional
  Tensor weight;    // f32 [1, width]
  Tensor sum;       // s; given exactly when `residual` is
  Tensor out;       // like x
  float epsilon = 0;
  float sum_scale = 1;
  Tensor addend;  // like x; optional
  Fp8Rows fp8;    // optional: `out` again
  BranchNorm branch_norm;

  RoundToFp8 rounding() const { return {out, fp8}; }
  void describe(Signature& s) {
    s.in("x", x, s.act);
    s.in("weight", weight, kF32, {1, x.cols});
    s.out("out", out, s.act, x);
    if (fp8) fp8.describe(s, kWrite, x);
    if (addend) s.in("addend", addend, s.act, x);
    if (branch_norm.weight) s.in("branch_weight", branch_norm.weight, kF32, weight);
    if (!residual && !sum && sum_scale == 1 && !branch_norm.weight) return;
    s.in("residual", residual, s.act, x);
    s.out("sum", sum, s.act, x);
  }
};

// grad_x is sum_scale times the gradient of s, which is that of the residual and of x. After a branch norm, x
// has grad_branch instead, which comes from grad_x as rounded to act.
struct RmsNormBackward {
  static constexpr OpInfo kInfo{"rms_norm_backward", kLight};
  Tensor sum;       // s
  Tensor weight;    // f32 [1, width]
  Tensor grad_out;  // like s
  Tensor grad_sum;  // optional: what s's other users contribute
  Tensor grad_x;    // like s
  float epsilon = 0;
  float sum_scale = 1;
  Fp8Rows fp8;  // optional: x's gradient again
  BranchNorm branch_norm;
  Tensor branch;       // x; given with a branch norm
  Tensor grad_branch;  // likewise

  const Tensor& gradient_of_x() const { return grad_branch ? grad_branch : grad_x; }
  RoundToFp8 rounding() const { return {gradient_of_x(), fp8}; }
  void describe(Signature& s) {
    s.in("sum", sum, s.act);
    s.in("weight", weight, kF32, {1, sum.cols});
    s.in("grad_out", grad_out, s.act, sum);
    if (grad_sum) s.in("grad_sum", grad_sum, s.act, sum);
    s.out("grad_x", grad_x, s.act, sum);
    if (fp8) fp8.describe(s, kWrite, sum);
    if (!branch_norm.weight && !branch && !grad_branch) return;
    s.in("branch_weight", branch_norm.weight, kF32, weight);
    s.in("branch", branch, s.act, sum);
    s.out("grad_branch", grad_branch, s.act, sum);
  }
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

  void describe(Signature& s) {
    s.in("x", x, s.act);
    s.in("weight", weight, kF32, {1, x.cols});
    s.in("bias", bias, kF32, {1, x.cols});
    s.out("out", out, s.act, x);
    if (groups <= 0 || x.cols % groups != 0) s.refuse("x {} is not made of {} equal groups", {x, groups});
  }
};

// Modulate is the norm of image transformers, whose scale and shift depend on the noise level.

// norm(x) is x, or x / sqrt(mean(x^2) + epsilon), or the same of x - mean(x), row by row.
enum class Norm { kNone = 0, kRms = 1, kLayer = 2 };  // the kernels' numbers too
// factor(s) is 1 + s, s or tanh(s).
enum class Factor { kOnePlus = 0, kPlain = 1, kTanh = 2 };  // the kernels' numbers too

// out = (norm(x) * weight + bias) * factor(scale) + shift + addend. All but x and out are optional.
struct Modulate {
  static constexpr OpInfo kInfo{"modulate", kLight};
  Tensor x;       // act [n, width]
  Tensor weight;  // f32 [1, width]
  Tensor bias;    // like weight; not with a scale
  Tensor scale;   // act [1, width]
  Tensor shift;   // like scale
  Tensor addend;  // like x
  Tensor out;     // like x
  Norm norm = Norm::kNone;
  Factor factor = Factor::kOnePlus;
  float epsilon = 0;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    if (weight) s.in("weight", weight, kF32, {1, x.cols});
    if (bias) s.in("bias", bias, kF32, {1, x.cols});
    if (bias && scale) s.refuse("wanted a bias or a scale, got both");
    if (scale) s.in("scale", scale, s.act, {1, x.cols});
    if (shift) s.in("shift", shift, s.act, {1, x.cols});
    if (addend) s.in("addend", addend, s.act, x);
    s.out("out", out, s.act, x);
  }
};

// The gradients are optional, and each replaces what was there. Sums over rows are taken in a fixed order.
struct ModulateBackward {
  static constexpr OpInfo kInfo{"modulate_backward", kLight};
  Modulate forward;   // with only its x, weight and scale, of which the last is required
  Tensor grad_out;    // like x
  Tensor grad_other;  // optional, like x: what x's other users contribute to grad_x
  Tensor grad_x;      // like x
  Tensor grad_scale;  // like scale
  Tensor grad_shift;  // like scale; only with grad_scale

  void describe(Signature& s) {
    const Tensor& x = forward.x;
    s.in("x", forward.x, s.act);
    if (forward.weight) s.in("weight", forward.weight, kF32, {1, x.cols});
    s.in("scale", forward.scale, s.act, {1, x.cols});
    s.in("grad_out", grad_out, s.act, x);
    if (grad_other) s.in("grad_other", grad_other, s.act, x);
    if (grad_x || grad_other || !grad_scale) s.out("grad_x", grad_x, s.act, x);
    if (grad_scale || grad_shift) s.out("grad_scale", grad_scale, s.act, forward.scale);
    if (grad_shift) s.out("grad_shift", grad_shift, s.act, forward.scale);
  }
};

}  // namespace temper::ops
