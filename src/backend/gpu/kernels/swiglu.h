#pragma once

// ops::SwiGlu and its backward pass. lora.h has both with fused LoRA products.
// Constants, such as: ACTIVATION=1

struct SwiGluParams {
  long rows, cols, gate_stride, up_stride, out_stride;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

FUNCTION void swiglu(Thread t, SwiGluParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* gate,
                     DEVICE const bf16* up, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const Chunk g = fetch_vec(gate + at.row * p.gate_stride + at.col, at.count);
  const Chunk u = fetch_vec(up + at.row * p.up_stride + at.col, at.count);
  store_vec(out + at.row * p.out_stride + at.col, gated<ACTIVATION>(g, u, empty_chunk()).out, at.count);
}

// Replaces gate and up by their gradients.
FUNCTION void swiglu_backward(Thread t, SwiGluParams p, GROUP Reduction& /*shared*/, DEVICE bf16* gate,
                              DEVICE bf16* up, DEVICE const bf16* grad_out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  gate += at.row * p.gate_stride + at.col;
  up += at.row * p.up_stride + at.col;
  const Chunk g = fetch_vec(gate, at.count);
  const Chunk u = fetch_vec(up, at.count);
  const GatedVecs vecs =
      gated<ACTIVATION>(g, u, fetch_vec(grad_out + at.row * p.out_stride + at.col, at.count));
  store_vec(gate, vecs.grad_gate, at.count);
  store_vec(up, vecs.grad_up, at.count);
}

#endif
