#pragma once

#include "ops/op.h"

#define TEMPER_ELEMENTWISE_OPS(X) X(ScaleBiasCap) X(Activate) X(ActivateBackward)

namespace temper::ops {

// In place, x = cap(scale * x + bias). A soft cap c above zero makes cap(z) = c tanh(z / c); otherwise cap(z)
// = z.
struct ScaleBiasCap {
  static constexpr OpInfo kInfo{"adjust", kLight};
  Tensor x;     // act or f32 [n, width]
  Tensor bias;  // optional, f32 [1, width]
  float scale = 1;
  float soft_cap = 0;

  void describe(Signature& s) {
    s.in_out("x", x, s.act_or_f32(x));
    if (bias) s.in("bias", bias, kF32, {1, x.cols});
    s.check_soft_cap(soft_cap);
  }
};

// The numbers are the kernels' too. The last two are only for gates: a sigmoid, and gpt-oss's, for which
// activation(gate) * up stands for g sigmoid(1.702 g) (u + 1), with g = min(gate, 7) and u = clamp(up, -7,
// 7).
enum class Activation { kSilu = 0, kGelu = 1, kGeluTanh = 2, kSigmoid = 3, kClampedSilu = 4 };
constexpr float kClampedSiluSharpness = 1.702F;
constexpr float kClampedSiluLimit = 7;

inline void check_plain(const Signature& s, Activation activation) {
  if (activation == Activation::kSigmoid || activation == Activation::kClampedSilu)
    s.refuse("cannot take an activation that is only for gates");
}

// out = activation(sharpness * x) / sharpness, both act [n, width]. `out` may be `x`. CLIP's quick GELU is
// SiLU with a sharpness of 1.702.
struct Activate {
  static constexpr OpInfo kInfo{"activate", kLight};
  Tensor x;
  Tensor out;
  Activation activation = Activation::kSilu;
  float sharpness = 1;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    s.out("out", out, s.act, x);
    check_plain(s, activation);
    if (!(sharpness > 0)) s.refuse("wanted a sharpness above 0, got {}", {sharpness});
  }
};

// For a sharpness of 1.
struct ActivateBackward {
  static constexpr OpInfo kInfo{"activate_backward", kLight};
  Tensor x;
  Tensor grad_out;
  Tensor grad_x;  // may be `x`
  Activation activation = Activation::kSilu;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    s.in("grad_out", grad_out, s.act, x);
    s.out("grad_x", grad_x, s.act, x);
    check_plain(s, activation);
  }
};

}  // namespace temper::ops
