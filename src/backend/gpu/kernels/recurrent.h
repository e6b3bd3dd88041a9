#pragma once

// What the kernels of ops/recurrent.h share: the heads' layout, the gates, and where sequences start.

enum {
  kLargestDeltaHead = 128,            // as ops::kMaxDeltaHeadSize
  kTeamLanes = kLargestDeltaHead / 8  // neighbours that hold one head, a vector each
};

// ops::DeltaHeads. Value head `member` of a key head is key_head * key_step + member * member_step.
struct DeltaHeadParams {
  long b_stride, a_stride;
  int key_heads, group, key_size, value_size;
  int key_step, member_step;
  float query_scale, l2_epsilon;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"

FUNCTION int value_head_of(DeltaHeadParams heads, int key_head, int member) {
  return key_head * heads.key_step + member * heads.member_step;
}

// A head's first column in qkv.
FUNCTION int query_column(DeltaHeadParams heads, int key_head) { return key_head * heads.key_size; }
FUNCTION int key_column(DeltaHeadParams heads, int key_head) {
  return (heads.key_heads + key_head) * heads.key_size;
}
FUNCTION int value_column(DeltaHeadParams heads, int value_head) {
  return 2 * heads.key_heads * heads.key_size + value_head * heads.value_size;
}

FUNCTION float logistic(float x) { return activated<kSigmoid>(x).value; }

// log(1 + y) loses the digits of a small y, for which the series serves.
FUNCTION float softplus(float x) {
  const float y = exponential(-magnitude(x));
  return maximum(x, 0.0F) + (y < 0.02F ? y * (1.0F - y * (0.5F - y * (1.0F / 3))) : logarithm(1.0F + y));
}

FUNCTION float decay_of(float a, float a_log, float dt_bias) {
  return exponential(-exponential(a_log) * softplus(a + dt_bias));
}

// The whole wave calls it.
FUNCTION float team_sum(float x) {
  UNROLL for (int mask = 1; mask < kTeamLanes; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// In generation, a piece is the tokens that one sequence has in a pass.
FUNCTION bool starts_piece(DEVICE const int* positions, DEVICE const int* rows, int token) {
  const int earlier_row = rows[larger(token - 1, 0)];
  const int row = rows[token];
  return positions[token] == 0 || token == 0 || row != earlier_row;
}

#endif
