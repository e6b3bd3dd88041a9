#pragma once

// What Apple's two kinds of tile share. The lane with bits edcba holds rows ecb and 1ecb of a result, and the
// four columns from da00. Apple does not specify that, so the driver runs probe.h before it uses either kind.

enum { kLaneRows = TILE_ROWS / 8 };

struct TileC {
  float value[4 * kLaneRows];
};

FUNCTION int slot_of(int element) { return element / 4; }
FUNCTION int row_of(int lane, int slot) { return ((lane >> 2) & 4) + ((lane >> 1) & 3) + 8 * slot; }
FUNCTION int column_of(int lane, int element) { return (lane & 8) + 4 * (lane & 1) + element % 4; }

FUNCTION float row_maximum(float x) {
  x = maximum(x, shuffle_xor(x, 1));
  return maximum(x, shuffle_xor(x, 8));
}

FUNCTION float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 8);
}

// The lane's four columns of a row in group memory, as two pairs.
FUNCTION uint2 load_columns(threadgroup const bf16* row, int lane) {
  return *reinterpret_cast<threadgroup const uint2*>(row + column_of(lane, 0));
}

// The lane's values of a matrix that is stored transposed.
FUNCTION bf16 load_transposed(threadgroup const bf16* from, int stride, int lane, int element) {
  return from[column_of(lane, element) * stride + row_of(lane, slot_of(element))];
}
