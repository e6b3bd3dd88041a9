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

  void describe(Signature& s) {
    s.in("x", x, kF32);
    if (bias) s.in("bias", bias, kF32, x);
    s.out("out", out, s.act, x);
  }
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

  void describe(Signature& s) {
    s.add(gradient_scales ? kReadWrite : kRead, "logits", logits, s.act);
    s.in("labels", labels, kI32, {1, logits.rows});
    s.out("losses", losses, kF32, labels);
    if (gradient_scales) s.in("gradient_scales", gradient_scales, kF32, labels);
    s.check_soft_cap(soft_cap);
  }
};

}  // namespace temper::ops
