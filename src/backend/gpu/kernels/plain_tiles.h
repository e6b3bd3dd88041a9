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

// Values of b at the lane's columns and eight values of k, as they are stored.
struct StoredB {
  Chunk of_row[8];
};

FUNCTION StoredB load_eight(LOCAL const TileB& b, int k) {
  StoredB stored = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    if (!b.k_first && i >= kLaneColumns) continue;
    GROUP const bf16* row = b.first + (b.k_first ? (k + i) * b.stride : i * b.stride + k);
    if (b.k_first && kLaneColumns == 4) {
      stored.of_row[i] = {{load_pair(row), load_pair(row + 2), 0U, 0U}};
    } else {
      stored.of_row[i] = load_chunk(row);
    }
  }
  return stored;
}

FUNCTION float value_in(LOCAL const Chunk& chunk, int i) {
  return i % 2 == 0 ? low_half(chunk.word[i / 2]) : high_half(chunk.word[i / 2]);
}

// c[i * c_stride] += a[i] b, so that each value of b is read and made a float once for kCount tiles. Unrolled
// over all of k, a kernel's loads would all come before its sums and overflow the registers. Registers cannot
// be indexed, so a's values move down instead.
#define HAS_TALL_TILES 1
template <int kCount>
FUNCTION void multiply_add_tall(LOCAL TileC* c, int c_stride, LOCAL const TileA* a, LOCAL const TileB& b) {
  Chunk now[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) now[i] = {{a[i].pair[0], a[i].pair[1], a[i].pair[2], a[i].pair[3]}};
  NO_UNROLL for (int first = 0; first < 16; first += 8) {
    const StoredB stored = load_eight(b, first);
    UNROLL for (int k = 0; k < 8; ++k) {
      UNROLL for (int e = 0; e < kLaneColumns; ++e) {
        const float right = b.k_first ? value_in(stored.of_row[k], e) : value_in(stored.of_row[e], k);
        UNROLL for (int i = 0; i < kCount; ++i) c[i * c_stride].value[e] += value_in(now[i], k) * right;
      }
    }
    UNROLL for (int i = 0; i < kCount; ++i)
        now[i] = {{a[i].pair[4], a[i].pair[5], a[i].pair[6], a[i].pair[7]}};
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
