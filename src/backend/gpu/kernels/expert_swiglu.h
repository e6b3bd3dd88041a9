#pragma once

// ops::ExpertSwiGluBackward.

struct ExpertSwiGluParams {
  long gate_up_stride, hidden_stride, down_stride, rows_stride, weights_stride, grad_stride;
  int routes, used;
  int width, rank;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

// A wave takes a route.
FUNCTION void expert_swiglu_backward(Thread t, ExpertSwiGluParams p, GROUP Reduction& /*shared*/,
                                     DEVICE bf16* gate_up, DEVICE bf16* hidden, DEVICE bf16* lora_down,
                                     DEVICE const int* rows, DEVICE const float* weights,
                                     DEVICE float* grad_weights) {
  const int route = t.group_x * kWaves + t.wave;
  if (route >= p.routes) return;
  const long token = route / p.used;
  const int choice = route % p.used;
  const long row = rows[token * p.rows_stride + choice];
  const float weight = weights[token * p.weights_stride + choice];
  gate_up += row * p.gate_up_stride;
  hidden += row * p.hidden_stride;
  float dot = 0.0F;
  NO_UNROLL for (int col = 8 * t.lane; col < p.width; col += 8 * WAVE) {
    const Chunk grad = load_chunk(hidden + col);
    const GatedVecs vecs =
        gated<ACTIVATION>(load_chunk(gate_up + col), load_chunk(gate_up + p.width + col), grad);
    const Vec8 d = to_vec(grad);
    UNROLL for (int i = 0; i < 8; ++i) dot += d.value[i] * vecs.out.value[i];
    store_scaled_vec(gate_up + col, vecs.grad_gate, 8, weight, 0);
    store_scaled_vec(gate_up + p.width + col, vecs.grad_up, 8, weight, 0);
    store_scaled_vec(hidden + col, vecs.out, 8, weight, 0);
  }
  NO_UNROLL for (int col = t.lane; col < p.rank; col += WAVE) {
    DEVICE bf16* at = lora_down + row * p.down_stride + col;
    store_one(at, weight * load_one(at));
  }
  UNROLL for (int mask = WAVE / 2; mask > 0; mask /= 2) dot += shuffle_xor(dot, mask);
  if (t.lane == 0) grad_weights[token * p.grad_stride + choice] = dot;
}

#endif
