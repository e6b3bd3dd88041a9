#pragma once

// 16x16 tiles over plain multiply-adds, for any chip and wave width. Lane l works on row l % 16, and on
// 256 / WAVE adjacent columns of the result.

enum { kLaneRows = 1, kLaneColumns = 256 / WAVE };

// The lane's whole row.
struct TileA {
  unsigned pair[8];
};
// The lane's columns would fill too many registers, so they stay in group memory.
struct TileB {
  GROUP const bf16* first;
  int stride;
  bool k_first;
};
struct TileC {
  float value[kLaneColumns];
};

FUNCTION int slot_of(int /*element*/) { return 0; }
FUNCTION int row_of(int lane, int /*slot*/) { return lane % 16; }
FUNCTION int column_of(int lane, int element) { return lane / 16 * kLaneColumns + element; }

FUNCTION float row_maximum(float x) {
  UNROLL for (int mask = 16; mask < WAVE; mask *= 2) x = maximum(x, shuffle_xor(x, mask));
  return x;
}

FUNCTION float row_sum(float x) {
  UNROLL for (int mask = 16; mask < WAVE; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

FUNCTION unsigned load_pair(GROUP const bf16* from) { return *reinterpret_cast<GROUP const unsigned*>(from); }

FUNCTION TileA load_a_mk(GROUP const bf16* from, int stride, int lane) {
  TileA a;
  UNROLL for (int i = 0; i < 8; ++i) a.pair[i] = load_pair(from + lane % 16 * stride + 2 * i);
  return a;
}

FUNCTION TileA load_a_km(GROUP const bf16* from, int stride, int lane) {
  TileA a;
  from += lane % 16;
  UNROLL for (int i = 0; i < 8; ++i) {
    a.pair[i] = unsigned(from[2 * i * stride]) | (unsigned(from[(2 * i + 1) * stride]) << 16);
  }
  return a;
}

FUNCTION TileB load_b_nk(GROUP const bf16* from, int stride, int lane) {
  return {from + column_of(lane, 0) * stride, stride, false};
}

FUNCTION TileB load_b_kn(GROUP const bf16* from, int stride, int lane) {
  return {from + column_of(lane, 0), stride, true};
}

// Each round joins the lane's columns with those of the lane that holds the neighbouring ones.
FUNCTION TileA to_operand(LOCAL const TileC& c, int lane) {
  TileA a;
  UNROLL for (int i = 0; i < kLaneColumns / 2; ++i) a.pair[i] =
      pack_factors(c.value[2 * i], c.value[2 * i + 1]);
  UNROLL for (int mask = 16; mask < WAVE; mask *= 2) {
    const int held = mask * kLaneColumns / 32;
    const bool second = (lane & mask) != 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i >= held) continue;
      const unsigned own = a.pair[i];
      const unsigned other = as_bits(shuffle_xor(as_float(own), mask));
      a.pair[i] = second ? other : own;
      a.pair[held + i] = second ? own : other;
    }
  }
  return a;
}

// Two, four or eight values of a row, from a multiple of that count.
FUNCTION Chunk load_values(GROUP const bf16* from, int count) {
  if (count == 8) return load_chunk(from);
  return {{load_pair(from), count == 4 ? load_pair(from + 2) : 0U, 0U, 0U}};
}

// c[i * c_stride] += a[i] b, so that each value of b is read and made a float once for kCount tiles. Unrolled
// over all of k, a kernel's loads would all come before its sums and overflow the registers. Registers cannot
// be indexed, so a's values move down instead. Kernels that multiply single tiles have the fewest to spare.
#define HAS_TALL_TILES 1
template <int kCount>
FUNCTION void multiply_add_tall(LOCAL TileC* c, int c_stride, LOCAL const TileA* a, LOCAL const TileB& b) {
  enum { kDepth = kCount > 1 ? 8 : 2 };
  TileA left[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) left[i] = a[i];
  NO_UNROLL for (int first = 0; first < 16; first += kDepth) {
    Chunk stored[8] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      if (b.k_first && i < kDepth) stored[i] = load_values(b.first + (first + i) * b.stride, kLaneColumns);
      if (!b.k_first && i < kLaneColumns) stored[i] = load_values(b.first + i * b.stride + first, kDepth);
    }
    UNROLL for (int k = 0; k < kDepth; ++k) {
      UNROLL for (int e = 0; e < kLaneColumns; ++e) {
        const float right = b.k_first ? value_in(stored[k].word, e) : value_in(stored[e].word, k);
        UNROLL for (int i = 0; i < kCount; ++i) c[i * c_stride].value[e] += value_in(left[i].pair, k) * right;
      }
    }
    UNROLL for (int i = 0; i < kCount; ++i) {
      UNROLL for (int pair = kDepth / 2; pair < 8; ++pair) left[i].pair[pair - kDepth / 2] =
          left[i].pair[pair];
    }
  }
}

FUNCTION void multiply_add(LOCAL TileC& c, TileA a, LOCAL const TileB& b) {
  multiply_add_tall<1>(&c, 0, &a, b);
}

// With its fields moved to an f16's, a code is 2^8 times too small.
enum { kFp8Factor = 1 << 16 };
FUNCTION float small_e4m3(unsigned word, int i) {
  return from_f16((((word >> (8 * i)) & 0x80U) << 8) | (((word >> (8 * i)) & 0x7fU) << 7));
}

FUNCTION void multiply_add_fp8(LOCAL TileC& c, TileA a, LOCAL const TileB& b) {
  NO_UNROLL for (int k = 0; k < 16; k += 2) {
    const unsigned left = a.pair[0];
    UNROLL for (int i = 0; i < 7; ++i) a.pair[i] = a.pair[i + 1];
    UNROLL for (int e = 0; e < kLaneColumns; ++e) {
      const unsigned right = load_pair(b.first + e * b.stride + k);
      UNROLL for (int i = 0; i < 4; ++i) c.value[e] += small_e4m3(left, i) * small_e4m3(right, i);
    }
  }
}
