#pragma once

// 16x16 tiles as two mma.sync.m16n8k16, for sm_80 and later. A tile is four 8x8 quarters, and in each of them
// lane l holds row l / 4, columns 2 * (l % 4) and the next.

enum { kLaneRows = 2 };

// Quarters in the order: top left, bottom left, top right, bottom right.
struct TileA {
  unsigned pair[4];
};
// Quarters of the [n, k] matrix in the order: top left, top right, bottom left, bottom right.
struct TileB {
  unsigned pair[4];
};
// Quarters in the order of TileA.
struct TileC {
  float value[8];
};

FUNCTION int slot_of(int element) { return element / 2 % 2; }
FUNCTION int row_of(int lane, int slot) { return lane / 4 + 8 * slot; }
FUNCTION int column_of(int lane, int element) { return element / 4 * 8 + lane % 4 * 2 + element % 2; }

FUNCTION float row_maximum(float x) {
  x = maximum(x, shuffle_xor(x, 1));
  return maximum(x, shuffle_xor(x, 2));
}

FUNCTION float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Lanes 8q to 8q + 7 give the addresses of the eight rows of quarter q.
FUNCTION const bf16* down_first(const bf16* from, int stride, int lane) {
  return from + lane % 16 * stride + lane / 16 * 8;
}

FUNCTION const bf16* across_first(const bf16* from, int stride, int lane) {
  return from + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8;
}

template <typename Tile>
FUNCTION Tile load_quarters(const bf16* row) {
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.pair[0]), "=r"(tile.pair[1]), "=r"(tile.pair[2]), "=r"(tile.pair[3])
               : "r"(group_address(row))
               : "memory");
  return tile;
}

template <typename Tile>
FUNCTION Tile load_quarters_transposed(const bf16* row) {
  Tile tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.pair[0]), "=r"(tile.pair[1]), "=r"(tile.pair[2]), "=r"(tile.pair[3])
               : "r"(group_address(row))
               : "memory");
  return tile;
}

FUNCTION TileA load_a_mk(const bf16* from, int stride, int lane) {
  return load_quarters<TileA>(down_first(from, stride, lane));
}

FUNCTION TileA load_a_km(const bf16* from, int stride, int lane) {
  return load_quarters_transposed<TileA>(across_first(from, stride, lane));
}

FUNCTION TileB load_b_nk(const bf16* from, int stride, int lane) {
  return load_quarters<TileB>(across_first(from, stride, lane));
}

FUNCTION TileB load_b_kn(const bf16* from, int stride, int lane) {
  return load_quarters_transposed<TileB>(down_first(from, stride, lane));
}

FUNCTION TileA to_operand(const TileC& c, int /*lane*/) {
  TileA a;
  UNROLL for (int i = 0; i < 4; ++i) a.pair[i] = pack_bf16(c.value[2 * i], c.value[2 * i + 1]);
  return a;
}

FUNCTION int thin_column_of(int lane) { return lane / 4; }

FUNCTION TileA pairs_as_a(const unsigned* pairs, int /*lane*/) {
  return {{pairs[0], pairs[1], pairs[2], pairs[3]}};
}

// The second instruction's results go unused, so the compiler drops it.
FUNCTION TileB pairs_as_thin_b(const unsigned* pairs, int /*lane*/) { return {{pairs[0], pairs[1], 0U, 0U}}; }

FUNCTION void multiply_add(TileC& c, const TileA& a, const TileB& b) {
  UNROLL for (int side = 0; side < 2; ++side) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.value[4 * side]), "+f"(c.value[4 * side + 1]), "+f"(c.value[4 * side + 2]),
          "+f"(c.value[4 * side + 3])
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b.pair[2 * side]),
          "r"(b.pair[2 * side + 1]));
  }
}
