#pragma once

// ops::Activate and its backward pass. In place, they read through the buffer that they write.

typedef ActivateParams Params;
typedef Reduction Shared;

FUNCTION void activate(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = out;
  const long count = p.cols - at.col;
  Vec8 vec = load_vec(x + at.row * p.x_stride + at.col, count);
  const float inverse = 1.0F / p.sharpness;
  UNROLL for (int i = 0; i < 8; ++i) {
    vec.value[i] = activated<ACTIVATION>(p.sharpness * vec.value[i]).value * inverse;
  }
  store_vec(out + at.row * p.out_stride + at.col, vec, count);
}

FUNCTION void activate_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
                                DEVICE const bf16* grad_out, DEVICE bf16* grad_x) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = grad_x;
  const long count = p.cols - at.col;
  const Chunk fetched = fetch_vec(x + at.row * p.x_stride + at.col, count);
  Vec8 grad = load_vec(grad_out + at.row * p.grad_out_stride + at.col, count);
  const Vec8 values = to_vec(fetched);
  UNROLL for (int i = 0; i < 8; ++i) {
    const Activated a = activated<ACTIVATION>(values.value[i]);
    grad.value[i] *= a.slope * a.slope_factor;
  }
  store_vec(grad_x + at.row * p.out_stride + at.col, grad, count);
}
