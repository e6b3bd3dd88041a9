#pragma once

// ops::SwiGlu and its backward pass, without riders.

typedef SwiGluParams Params;
typedef Reduction Shared;

FUNCTION void swiglu(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* gate,
                     DEVICE const bf16* up, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  const Chunk g = fetch_vec(gate + at.row * p.gate_stride + at.col, count);
  const Chunk u = fetch_vec(up + at.row * p.up_stride + at.col, count);
  store_vec(out + at.row * p.out_stride + at.col, gated<ACTIVATION>(g, u, empty_chunk()).out, count);
}

// Replaces gate and up by their gradients.
FUNCTION void swiglu_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* gate,
                              DEVICE bf16* up, DEVICE const bf16* grad_out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  gate += at.row * p.gate_stride + at.col;
  up += at.row * p.up_stride + at.col;
  const Chunk g = fetch_vec(gate, count);
  const Chunk u = fetch_vec(up, count);
  const GatedVecs vecs = gated<ACTIVATION>(g, u, fetch_vec(grad_out + at.row * p.out_stride + at.col, count));
  store_vec(gate, vecs.grad_gate, count);
  store_vec(up, vecs.grad_up, count);
}
