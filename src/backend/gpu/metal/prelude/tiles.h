#pragma once

// 16x16 tiles as four 8x8 simdgroup_matrix of float, which needs no support for bfloat. In each quarter, the
// lane with bits edcba holds row ecb, columns da0 and da1. Apple does not specify that, so the driver runs
// probe.h before it uses this file.

#include <metal_simdgroup_matrix>

enum { kLaneRows = 2 };

// Two values of each quarter, in the order: top left, bottom left, top right, bottom right.
struct TileC {
  float value[8];
};
struct TileA {
  TileC matrix;
};
struct TileB {
  TileC matrix;
};

FUNCTION int slot_of(int element) { return element / 2 % 2; }
FUNCTION int row_of(int lane, int slot) { return ((lane >> 2) & 4) + ((lane >> 1) & 3) + 8 * slot; }

FUNCTION int column_of(int lane, int element) {
  return ((lane >> 1) & 4) + 2 * (lane & 1) + element / 4 * 8 + element % 2;
}

FUNCTION float row_maximum(float x) {
  x = maximum(x, shuffle_xor(x, 1));
  return maximum(x, shuffle_xor(x, 8));
}

FUNCTION float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 8);
}

FUNCTION TileC load_as_stored(threadgroup const bf16* from, int stride, int lane) {
  TileC tile;
  UNROLL for (int e = 0; e < 8; e += 2) {
    threadgroup const bf16* at = from + row_of(lane, slot_of(e)) * stride + column_of(lane, e);
    const unsigned pair = *reinterpret_cast<threadgroup const unsigned*>(at);
    tile.value[e] = low_half(pair);
    tile.value[e + 1] = high_half(pair);
  }
  return tile;
}

FUNCTION TileC load_transposed(threadgroup const bf16* from, int stride, int lane) {
  TileC tile;
  UNROLL for (int e = 0; e < 8; ++e) {
    tile.value[e] = low_half(from[column_of(lane, e) * stride + row_of(lane, slot_of(e))]);
  }
  return tile;
}

FUNCTION TileA load_a_mk(threadgroup const bf16* from, int stride, int lane) {
  return {load_as_stored(from, stride, lane)};
}

FUNCTION TileA load_a_km(threadgroup const bf16* from, int stride, int lane) {
  return {load_transposed(from, stride, lane)};
}

FUNCTION TileB load_b_nk(threadgroup const bf16* from, int stride, int lane) {
  return {load_transposed(from, stride, lane)};
}

FUNCTION TileB load_b_kn(threadgroup const bf16* from, int stride, int lane) {
  return {load_as_stored(from, stride, lane)};
}

FUNCTION TileA to_operand(thread const TileC& c, int /*lane*/) { return {c}; }

FUNCTION metal::simdgroup_float8x8 quarter_of(thread const TileC& tile, int down, int across) {
  metal::simdgroup_float8x8 quarter;
  quarter.thread_elements()[0] = tile.value[4 * across + 2 * down];
  quarter.thread_elements()[1] = tile.value[4 * across + 2 * down + 1];
  return quarter;
}

FUNCTION void multiply_add(thread TileC& c, thread const TileA& a, thread const TileB& b) {
  UNROLL for (int down = 0; down < 2; ++down) {
    UNROLL for (int across = 0; across < 2; ++across) {
      metal::simdgroup_float8x8 sum = quarter_of(c, down, across);
      UNROLL for (int k = 0; k < 2; ++k) {
        metal::simdgroup_float8x8 left = quarter_of(a.matrix, down, k);
        metal::simdgroup_float8x8 right = quarter_of(b.matrix, k, across);
        metal::simdgroup_multiply_accumulate(sum, left, right, sum);
      }
      c.value[4 * across + 2 * down] = sum.thread_elements()[0];
      c.value[4 * across + 2 * down + 1] = sum.thread_elements()[1];
    }
  }
}
