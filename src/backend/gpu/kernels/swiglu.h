#pragma once

// ops::SwiGlu and its backward pass.

typedef SwiGluParams Params;
typedef Reduction Shared;

FUNCTION float sigmoid(float x) { return 1.0F / (1.0F + exponential(-x)); }

FUNCTION void swiglu(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* gate,
                     DEVICE const bf16* up, DEVICE bf16* out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  const Run g = load_run(gate + at.row * p.gate_stride + at.col, count);
  Run u = load_run(up + at.row * p.up_stride + at.col, count);
  UNROLL for (int i = 0; i < 8; ++i) u.value[i] *= g.value[i] * sigmoid(g.value[i]);
  store_run(out + at.row * p.out_stride + at.col, u, count);
}

// Replaces gate and up by their gradients. With s = sigmoid(g): silu'(g) = s * (1 + g * (1 - s)).
FUNCTION void swiglu_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* gate,
                              DEVICE bf16* up, DEVICE const bf16* grad_out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  Run g = load_run(gate + at.row * p.gate_stride + at.col, count);
  Run u = load_run(up + at.row * p.up_stride + at.col, count);
  const Run d = load_run(grad_out + at.row * p.out_stride + at.col, count);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float x = g.value[i];
    const float s = sigmoid(x);
    g.value[i] = d.value[i] * u.value[i] * s * (1.0F + x * (1.0F - s));
    u.value[i] = d.value[i] * x * s;
  }
  store_run(gate + at.row * p.gate_stride + at.col, g, count);
  store_run(up + at.row * p.up_stride + at.col, u, count);
}
