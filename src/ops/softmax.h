#pragma once

#include "ops/op.h"

#define TEMPER_SOFTMAX_OPS(X) X(Softmax) X(CrossEntropy)

namespace temper::ops {

// out = softmax(x + bias), row by row: for attention that Attention cannot do, with a bias or a wider head.
struct Softmax {
  static constexpr OpInfo kInfo{"softmax", kLight};
  Tensor x;     // f32 [n, keys]
  Tensor bias;  // optional, like x
  Tensor out;   // act [n, keys]

  Operands operands() { return {{"x", &x}, {"bias", &bias}, {"out", &out, kWrite}}; }
  void check(const ShapeCheck& c) const {
    c.want(x, DType::kF32);
    if (bias) c.want(bias, DType::kF32, x);
    c.want(out, c.act, x);
  }
  Cost cost() const { return {}; }
};

// losses[i] = -log softmax(cap(logits[i]))[labels[i]]. With `gradient_scales`, row i of the logits is then
// replaced by the gradient of gradient_scales[i] * losses[i].
struct CrossEntropy {
  static constexpr OpInfo kInfo{"cross_entropy", kLight};
  Tensor logits;           // act [n, vocabulary]
  Tensor labels;           // i32 [1, n]
  Tensor losses;           // f32 [1, n]
  Tensor gradient_scales;  // optional, f32 [1, n]
  float soft_cap = 0;      // as in ScaleBiasCap

  Operands operands() {
    return {{"logits", &logits, gradient_scales ? kReadWrite : kRead},
            {"labels", &labels},
            {"losses", &losses, kWrite},
            {"gradient_scales", &gradient_scales}};
  }
  void check(const ShapeCheck& c) const {
    c.want(logits, c.act);
    c.want(labels, DType::kI32, 1, logits.rows);
    c.want(losses, DType::kF32, 1, logits.rows);
    if (gradient_scales) c.want(gradient_scales, DType::kF32, losses);
    c.soft_cap(soft_cap);
  }
  Cost cost() const { return {}; }
};

}  // namespace temper::ops
