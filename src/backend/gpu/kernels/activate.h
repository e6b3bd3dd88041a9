#pragma once

// ops::Activate and its backward pass. In place, they read through the buffer that they write.

typedef ActivateParams Params;
typedef Reduction Shared;

FUNCTION void activate(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x, DEVICE bf16* out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = out;
  const long count = p.cols - at.col;
  Run run = load_run(x + at.row * p.x_stride + at.col, count);
  const float inverse = 1.0F / p.sharpness;
  UNROLL for (int i = 0; i < 8; ++i) {
    run.value[i] = activated<ACTIVATION>(p.sharpness * run.value[i]).value * inverse;
  }
  store_run(out + at.row * p.out_stride + at.col, run, count);
}

FUNCTION void activate_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
                                DEVICE const bf16* grad_out, DEVICE bf16* grad_x) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  if (p.in_place != 0) x = grad_x;
  const long count = p.cols - at.col;
  const Chunk fetched = fetch_run(x + at.row * p.x_stride + at.col, count);
  Run grad = load_run(grad_out + at.row * p.grad_out_stride + at.col, count);
  const Run values = to_run(fetched);
  UNROLL for (int i = 0; i < 8; ++i) {
    const Activated a = activated<ACTIVATION>(values.value[i]);
    grad.value[i] *= a.slope * a.slope_factor;
  }
  store_run(grad_x + at.row * p.out_stride + at.col, grad, count);
}
