#pragma once

// ops::SwiGlu and its backward pass, without riders.

typedef SwiGluParams Params;
typedef Reduction Shared;

FUNCTION void swiglu(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* gate,
                     DEVICE const bf16* up, DEVICE bf16* out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  const Chunk g = fetch_run(gate + at.row * p.gate_stride + at.col, count);
  const Chunk u = fetch_run(up + at.row * p.up_stride + at.col, count);
  store_run(out + at.row * p.out_stride + at.col, gated<ACTIVATION>(g, u, empty_chunk()).out, count);
}

// Replaces gate and up by their gradients.
FUNCTION void swiglu_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* gate,
                              DEVICE bf16* up, DEVICE const bf16* grad_out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  gate += at.row * p.gate_stride + at.col;
  up += at.row * p.up_stride + at.col;
  const Chunk g = fetch_run(gate, count);
  const Chunk u = fetch_run(up, count);
  const GatedRuns runs = gated<ACTIVATION>(g, u, fetch_run(grad_out + at.row * p.out_stride + at.col, count));
  store_run(gate, runs.grad_gate, count);
  store_run(up, runs.grad_up, count);
}
