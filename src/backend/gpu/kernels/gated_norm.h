#pragma once

// ops::GatedNorm and its backward pass. A team of lanes takes one head of one token.

#include "backend/gpu/kernels/recurrent.h"

struct GatedNormParams {
  long rows, x_stride, gate_stride;
  long out_stride;  // or grad_out's
  long grad_x_stride, grad_gate_stride;
  int heads, head_size;
  float epsilon;
};

#ifdef ON_GPU

// A thread's vector of the inputs.
struct NormedVec {
  Vec8 normed, gate, weight;
  float inverse_rms;
};

// Threads past the end of a head or of the rows get a count of zero.
FUNCTION Place place_in_head(Thread t, GatedNormParams p) {
  const unsigned head = unsigned(t.group_x) * (THREADS / kTeamLanes) + unsigned(t.index) / kTeamLanes;
  const long row = head / unsigned(p.heads);
  const int col = t.index % kTeamLanes * 8;
  return {row, int(head % unsigned(p.heads)) * p.head_size + col, row < p.rows && col < p.head_size ? 8 : 0};
}

FUNCTION NormedVec load_normed(Thread t, GatedNormParams p, Place place, DEVICE const bf16* x,
                               DEVICE const bf16* gate, DEVICE const float* weight) {
  const Chunk fetched = fetch_vec(x + place.row * p.x_stride + place.col, place.count);
  const Chunk fetched_gate = fetch_vec(gate + place.row * p.gate_stride + place.col, place.count);
  NormedVec vec;
  vec.weight = load_vec(weight + t.index % kTeamLanes * 8, place.count);
  vec.normed = to_vec(fetched);
  vec.gate = to_vec(fetched_gate);
  vec.inverse_rms =
      1.0F / square_root(team_sum(dot_vecs(vec.normed, vec.normed)) / float(p.head_size) + p.epsilon);
  UNROLL for (int i = 0; i < 8; ++i) vec.normed.value[i] *= vec.inverse_rms;
  return vec;
}

FUNCTION void gated_norm(Thread t, GatedNormParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                         DEVICE const bf16* gate, DEVICE const float* weight, DEVICE bf16* out) {
  const Place place = place_in_head(t, p);
  const NormedVec vec = load_normed(t, p, place, x, gate, weight);
  Vec8 result = multiply_vecs(vec.normed, vec.weight);
  UNROLL for (int i = 0; i < 8; ++i) result.value[i] *= activated<kSilu>(vec.gate.value[i]).value;
  store_vec(out + place.row * p.out_stride + place.col, result, place.count);
}

FUNCTION void gated_norm_backward(Thread t, GatedNormParams p, GROUP Reduction& /*shared*/,
                                  DEVICE const bf16* x, DEVICE const bf16* gate, DEVICE const float* weight,
                                  DEVICE const bf16* grad_out, DEVICE bf16* grad_x, DEVICE bf16* grad_gate) {
  const Place place = place_in_head(t, p);
  const Chunk fetched = fetch_vec(grad_out + place.row * p.out_stride + place.col, place.count);
  const NormedVec vec = load_normed(t, p, place, x, gate, weight);
  Vec8 of_normed = multiply_vecs(to_vec(fetched), vec.weight);
  Vec8 of_gate = multiply_vecs(of_normed, vec.normed);
  UNROLL for (int i = 0; i < 8; ++i) {
    const Activated silu = activated<kSilu>(vec.gate.value[i]);
    of_gate.value[i] *= silu.slope * silu.slope_factor;
    of_normed.value[i] *= silu.value;
  }
  const float along = team_sum(dot_vecs(of_normed, vec.normed)) / float(p.head_size);
  UNROLL for (int i = 0; i < 8; ++i) {
    of_normed.value[i] = vec.inverse_rms * (of_normed.value[i] - along * vec.normed.value[i]);
  }
  store_vec(grad_x + place.row * p.grad_x_stride + place.col, of_normed, place.count);
  store_vec(grad_gate + place.row * p.grad_gate_stride + place.col, of_gate, place.count);
}

#endif
