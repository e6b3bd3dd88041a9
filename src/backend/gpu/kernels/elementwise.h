#pragma once

// ops::ScaleBiasCap, Activate and its backward pass. Each thread takes one vector.
// Constants, such as: ACTIVATION=1

struct ScaleBiasCapParams {
  long rows, cols, stride;
  int has_bias;
  float scale, soft_cap;
};

struct ActivateParams {
  long rows, cols, x_stride, grad_out_stride, out_stride;
  int in_place;
  float sharpness;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

template <typename Value>
FUNCTION void scale_bias_cap(Thread t, ScaleBiasCapParams p, GROUP Reduction& /*shared*/, DEVICE Value* x,
                             DEVICE const float* bias) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  x += at.row * p.stride + at.col;
  Vec8 vec = load_vec(x, at.count);
  const Vec8 shift = p.has_bias != 0 ? load_vec(bias + at.col, at.count) : zero_vec();
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = p.scale * vec.value[i] + shift.value[i];
  if (p.soft_cap > 0.0F) {
    const float inverse = 1.0F / p.soft_cap;
    UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = p.soft_cap * hyperbolic_tangent(vec.value[i] * inverse);
  }
  store_vec(x, vec, at.count);
}

#ifdef ACTIVATION

// In place, activate and activate_backward read through the buffer that they write.
FUNCTION void activate(Thread t, ActivateParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                       DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = out;
  Vec8 vec = load_vec(x + at.row * p.x_stride + at.col, at.count);
  const float inverse = 1.0F / p.sharpness;
  UNROLL for (int i = 0; i < 8; ++i) {
    vec.value[i] = activated<ACTIVATION>(p.sharpness * vec.value[i]).value * inverse;
  }
  store_vec(out + at.row * p.out_stride + at.col, vec, at.count);
}

FUNCTION void activate_backward(Thread t, ActivateParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                                DEVICE const bf16* grad_out, DEVICE bf16* grad_x) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = grad_x;
  const Chunk fetched = fetch_vec(x + at.row * p.x_stride + at.col, at.count);
  Vec8 grad = load_vec(grad_out + at.row * p.grad_out_stride + at.col, at.count);
  const Vec8 values = to_vec(fetched);
  UNROLL for (int i = 0; i < 8; ++i) {
    const Activated a = activated<ACTIVATION>(values.value[i]);
    grad.value[i] *= a.slope * a.slope_factor;
  }
  store_vec(grad_x + at.row * p.out_stride + at.col, grad, at.count);
}

#endif

#endif
