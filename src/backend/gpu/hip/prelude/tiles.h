#pragma once

// 16x16 tiles on MFMA (CDNA, 64 lanes) and WMMA (RDNA 3 and 4, 32 lanes).
//
// In all these instructions, lane l gives values of row l % 16 of the first factor and of column l % 16 of
// the second, and gets values of column l % 16 of the result. We give them B^T and A^T, and so get (A B)^T: a
// lane holds row l % 16 of our result, and 256 / WAVE adjacent columns.
//
// Which k a lane's values stand for is our choice, as long as both factors agree. We choose the lane's
// columns of a result, which so becomes an operand without leaving the lane. gfx11 differs twice: each lane
// gives all 16 values of k, and the two halves of the wave get alternate rows of the instruction's result.
//
// On CDNA, factors that come from group memory may have a TILE_DEPTH of 32. A lane then reads 16 bytes at
// once, which spans all the banks where 8 bytes would span half.

enum { kLaneRows = 1, kLaneColumns = 256 / WAVE };

// hipRTC 6.3 hangs on gfx908 where the GEMM branches around products.
#if defined(__gfx908__)
#define SKIPS_TILES 0
#endif

FUNCTION int slot_of(int /*element*/) { return 0; }
FUNCTION int row_of(int lane, int /*slot*/) { return lane % 16; }
FUNCTION int column_of(int lane, int element) { return lane / 16 * kLaneColumns + element; }

#if defined(__GFX11__)
enum { kLanePairs = 8 };
FUNCTION int first_k(int /*lane*/) { return 0; }
// The instruction's row 2e + g arrives as value e in half g of the wave, so it is given our column 8g + e.
FUNCTION int column_of_b(int lane) { return lane % 2 * 8 + lane % 16 / 2; }
#else
enum { kLanePairs = TILE_DEPTH * 8 / WAVE };
FUNCTION int first_k(int lane) { return lane / 16 * 2 * kLanePairs; }
FUNCTION int column_of_b(int lane) { return lane % 16; }
#endif

// Pairs of bf16 along k, from first_k.
typedef unsigned Factor __attribute__((vector_size(4 * kLanePairs)));
// The types that the instructions take.
typedef short Halves __attribute__((vector_size(4 * kLanePairs)));
typedef float Floats __attribute__((vector_size(4 * kLaneColumns)));

struct TileA {
  Factor pair;
};
struct TileB {
  Factor pair;
};
struct TileC {
  float value[kLaneColumns];
};

FUNCTION float row_maximum(float x) {
  UNROLL for (int mask = 16; mask < WAVE; mask *= 2) x = maximum(x, shuffle_xor(x, mask));
  return x;
}

FUNCTION float row_sum(float x) {
  UNROLL for (int mask = 16; mask < WAVE; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

FUNCTION Factor load_along_row(const bf16* row, int lane) {
  Factor pairs;
  __builtin_memcpy(&pairs, __builtin_assume_aligned(row + first_k(lane), kLanePairs < 4 ? 8 : 16),
                   sizeof(pairs));
  return pairs;
}

FUNCTION Factor load_down_column(const bf16* column, int stride, int lane) {
  column += first_k(lane) * stride;
  Halves values = {};
  UNROLL for (int k = 0; k < 2 * kLanePairs; ++k) values[k] = short(column[k * stride]);
  return __builtin_bit_cast(Factor, values);
}

FUNCTION TileA load_a_mk(const bf16* from, int stride, int lane) {
  return {load_along_row(from + lane % 16 * stride, lane)};
}

FUNCTION TileA load_a_km(const bf16* from, int stride, int lane) {
  return {load_down_column(from + lane % 16, stride, lane)};
}

FUNCTION TileB load_b_nk(const bf16* from, int stride, int lane) {
  return {load_along_row(from + column_of_b(lane) * stride, lane)};
}

FUNCTION TileB load_b_kn(const bf16* from, int stride, int lane) {
  return {load_down_column(from + column_of_b(lane), stride, lane)};
}

// The padding puts the two quarters of a wave that read together in different banks.
#define HAS_PAIRED_ROWS 1
enum { kPairedPad = kLanePairs == 2 ? 16 : 8 };

FUNCTION Factor load_down_pairs(const bf16* column, int stride, int lane) {
  column += first_k(lane) / 2 * stride;
  Factor pairs = {};
  UNROLL for (int i = 0; i < kLanePairs; ++i) pairs[i] =
      *reinterpret_cast<const unsigned*>(column + i * stride);
  return pairs;
}

FUNCTION TileA load_a_paired(const bf16* from, int stride, int lane) {
  return {load_down_pairs(from + lane % 16 * 2, stride, lane)};
}

FUNCTION TileB load_b_paired(const bf16* from, int stride, int lane) {
  return {load_down_pairs(from + column_of_b(lane) * 2, stride, lane)};
}

FUNCTION Factor factor_of(const unsigned* pairs, int lane) {
  Factor factor = {};
  UNROLL for (int i = 0; i < kLaneColumns / 2; ++i) {
#if defined(__GFX11__)
    const unsigned other = as_bits(shuffle_xor(as_float(pairs[i]), 16));
    factor[i] = lane < 16 ? pairs[i] : other;
    factor[4 + i] = lane < 16 ? other : pairs[i];
#else
    factor[i] = pairs[i];
#endif
  }
  return factor;
}

FUNCTION int thin_column_of(int lane) { return column_of_b(lane); }
FUNCTION TileA pairs_as_a(const unsigned* pairs, int lane) { return {factor_of(pairs, lane)}; }
FUNCTION TileB pairs_as_thin_b(const unsigned* pairs, int lane) { return {factor_of(pairs, lane)}; }

FUNCTION TileA to_operand(const TileC& c, int lane) {
  unsigned pairs[kLaneColumns / 2];
  UNROLL for (int i = 0; i < kLaneColumns / 2; ++i) pairs[i] =
      pack_factors(c.value[2 * i], c.value[2 * i + 1]);
  return pairs_as_a(pairs, lane);
}

FUNCTION Floats matrix_instruction(Halves first, Halves second, Floats sums) {
#if defined(__gfx908__)
  typedef short Two __attribute__((vector_size(4)));
  UNROLL for (int k = 0; k < 2 * kLanePairs; k += 2) {
    sums = __builtin_amdgcn_mfma_f32_16x16x8bf16(Two{first[k], first[k + 1]}, Two{second[k], second[k + 1]},
                                                 sums, 0, 0, 0);
  }
  return sums;
#elif defined(__GFX11__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(first, second, sums);
#elif defined(__GFX12__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(first, second, sums);
#elif defined(__gfx950__) && TILE_DEPTH == 32
  typedef __bf16 Eight __attribute__((vector_size(16)));
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(__builtin_bit_cast(Eight, first),
                                                 __builtin_bit_cast(Eight, second), sums, 0, 0, 0);
#else
  typedef short Four __attribute__((vector_size(8)));
  UNROLL for (int k = 0; k < 2 * kLanePairs; k += 4) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        Four{first[k], first[k + 1], first[k + 2], first[k + 3]},
        Four{second[k], second[k + 1], second[k + 2], second[k + 3]}, sums, 0, 0, 0);
  }
  return sums;
#endif
}

FUNCTION Floats sums_of(const TileC& c) {
  Floats sums = {};
  UNROLL for (int e = 0; e < kLaneColumns; ++e) sums[e] = c.value[e];
  return sums;
}

FUNCTION void keep_sums(TileC& c, Floats sums) {
#if WAVE == 32
  // Keeps the WMMA here. ROCm's compiler may otherwise move it down to its first use, which fills the
  // registers with its factors, and may be in a branch that only some lanes take.
  asm volatile("" : "+v"(sums));
#endif
  UNROLL for (int e = 0; e < kLaneColumns; ++e) c.value[e] = sums[e];
}

FUNCTION void multiply_add(TileC& c, const TileA& a, const TileB& b) {
  keep_sums(c, matrix_instruction(__builtin_bit_cast(Halves, b.pair), __builtin_bit_cast(Halves, a.pair),
                                  sums_of(c)));
}

// Eight of a factor's FP8 codes.
typedef int EightCodes __attribute__((vector_size(8)));
FUNCTION EightCodes codes_from(Factor pairs, int i) { return EightCodes{int(pairs[i]), int(pairs[i + 1])}; }

#if defined(__gfx942__)
// Its codes have a bias of 8, so it reads each of ours as half its value.
enum { kFp8Factor = 4 };

FUNCTION void multiply_add_fp8(TileC& c, const TileA& a, const TileB& b) {
  UNROLL for (int i = 0; i < kLanePairs; i += 2) {
    keep_sums(c, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(__builtin_bit_cast(long, codes_from(b.pair, i)),
                                                            __builtin_bit_cast(long, codes_from(a.pair, i)),
                                                            sums_of(c), 0, 0, 0));
  }
}
#elif defined(__GFX12__)
enum { kFp8Factor = 1 };

FUNCTION void multiply_add_fp8(TileC& c, const TileA& a, const TileB& b) {
  UNROLL for (int i = 0; i < kLanePairs; i += 2) {
    keep_sums(c, __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(codes_from(b.pair, i),
                                                                      codes_from(a.pair, i), sums_of(c)));
  }
}
#endif
