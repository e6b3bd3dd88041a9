#pragma once

#include "ops/op.h"

// Image transformers' norms, with a scale and a shift that depend on the noise level.
#define TEMPER_MODULATE_OPS(X) X(Modulate) X(ModulateBackward)

namespace temper::ops {

// norm(x) is x, or x / sqrt(mean(x^2) + epsilon), or the same of x - mean(x), row by row.
enum class Norm { kNone, kRms, kLayer };
// factor(s) is 1 + s, s or tanh(s).
enum class Factor { kOnePlus, kPlain, kTanh };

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

  Operands operands() {
    return {{"x", &x},         {"weight", &weight}, {"bias", &bias},      {"scale", &scale},
            {"shift", &shift}, {"addend", &addend}, {"out", &out, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    check_norm(c);
    c.want(out, c.act, x);
    if (bias) c.want(bias, DType::kF32, 1, x.cols);
    if (bias && scale) c.refuse("wanted a bias or a scale, got both");
    if (shift) c.want(shift, c.act, 1, x.cols);
    if (addend) c.want(addend, c.act, x);
  }
  Cost cost() const { return {}; }
  // What the backward pass uses too.
  void check_norm(const ShapeCheck& c) const {
    c.want(x, c.act);
    if (weight) c.want(weight, DType::kF32, 1, x.cols);
    if (scale) c.want(scale, c.act, 1, x.cols);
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

  Operands operands() {
    return {{"x", &forward.x},
            {"weight", &forward.weight},
            {"scale", &forward.scale},
            {"grad_out", &grad_out},
            {"grad_other", &grad_other},
            {"grad_x", &grad_x, kWrite},
            {"grad_scale", &grad_scale, kWrite},
            {"grad_shift", &grad_shift, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    const Tensor& x = forward.x;
    forward.check_norm(c);
    c.want(forward.scale, c.act, 1, x.cols);
    c.want(grad_out, c.act, x);
    if (grad_other) c.want(grad_other, c.act, x);
    if (grad_x || grad_other || !grad_scale) c.want(grad_x, c.act, x);
    if (grad_scale || grad_shift) c.want(grad_scale, c.act, 1, x.cols);
    if (grad_shift) c.want(grad_shift, c.act, 1, x.cols);
  }
  Cost cost() const { return {}; }
};

}  // namespace temper::ops
