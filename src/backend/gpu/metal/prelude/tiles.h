#pragma once

// Tiles as 8x8 simdgroup_matrix of float, which needs no support for bfloat. In such a matrix, the lane with
// bits edcba holds row ecb, columns da0 and da1. One matrix takes a tile's even columns and another its odd
// ones, and likewise for k, so that a lane's values are adjacent in memory. lanes.h comes before this file.

#include <metal_simdgroup_matrix>

struct TileA {
  TileC matrix;
};
// The lane's columns at an even k and at the next.
struct TileB {
  float value[2][4];
};

FUNCTION void load_row(thread float* to, threadgroup const bf16* row, int lane) {
  const uint2 pairs = load_columns(row, lane);
  to[0] = low_half(pairs.x);
  to[1] = high_half(pairs.x);
  to[2] = low_half(pairs.y);
  to[3] = high_half(pairs.y);
}

FUNCTION TileA load_a_mk(threadgroup const bf16* from, int stride, int lane) {
  TileA a;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot)
      load_row(a.matrix.value + 4 * slot, from + row_of(lane, slot) * stride, lane);
  return a;
}

FUNCTION TileA load_a_km(threadgroup const bf16* from, int stride, int lane) {
  TileA a;
  UNROLL for (int e = 0; e < 4 * kLaneRows; ++e) a.matrix.value[e] =
      low_half(load_transposed(from, stride, lane, e));
  return a;
}

FUNCTION TileB load_b_nk(threadgroup const bf16* from, int stride, int lane) {
  TileB b;
  UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned pair = *reinterpret_cast<threadgroup const unsigned*>(from + column_of(lane, i) * stride +
                                                                         2 * row_of(lane, 0));
    b.value[0][i] = low_half(pair);
    b.value[1][i] = high_half(pair);
  }
  return b;
}

FUNCTION TileB load_b_kn(threadgroup const bf16* from, int stride, int lane) {
  TileB b;
  UNROLL for (int odd = 0; odd < 2; ++odd)
      load_row(b.value[odd], from + (2 * row_of(lane, 0) + odd) * stride, lane);
  return b;
}

FUNCTION TileA to_operand(thread const TileC& c, int /*lane*/) { return {c}; }

// Of every other value.
FUNCTION metal::simdgroup_float8x8 simdgroup_matrix_of(thread const float* values) {
  metal::simdgroup_float8x8 matrix;
  matrix.thread_elements()[0] = values[0];
  matrix.thread_elements()[1] = values[2];
  return matrix;
}

FUNCTION void multiply_add(thread TileC& c, thread const TileA& a, thread const TileB& b) {
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      metal::simdgroup_float8x8 sum = simdgroup_matrix_of(c.value + 4 * slot + odd);
      UNROLL for (int k = 0; k < 2; ++k) {
        metal::simdgroup_float8x8 left = simdgroup_matrix_of(a.matrix.value + 4 * slot + k);
        metal::simdgroup_float8x8 right = simdgroup_matrix_of(b.value[k] + odd);
        metal::simdgroup_multiply_accumulate(sum, left, right, sum);
      }
      c.value[4 * slot + odd] = sum.thread_elements()[0];
      c.value[4 * slot + odd + 2] = sum.thread_elements()[1];
    }
  }
}
