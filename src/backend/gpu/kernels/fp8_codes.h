#pragma once

// ops::Fp8Rows, for the kernels that write one.

#ifndef HAS_PACK_E4M3
// For a size of at most 448. Numbers from 2^14 are 2^-9 apart, as subnormal codes are.
FUNCTION unsigned round_to_e4m3(float value) {
  const unsigned size = as_bits(value) & 0x7fffffffU;
  const unsigned subnormal = as_bits(as_float(size) + 16384.0F);
  const unsigned normal = ((size + 0x7ffffU + ((size >> 20) & 1U)) >> 20) - (120U << 3);
  return ((size < 0x3c800000U ? subnormal : normal) & 0x7fU) | ((as_bits(value) >> 24) & 0x80U);
}

FUNCTION unsigned pack_e4m3(float low, float high) { return round_to_e4m3(low) | (round_to_e4m3(high) << 8); }
#endif

// The size of a bf16 as an integer, in which order NaN comes last.
FUNCTION int size_in_pair(unsigned pair, int half_index) {
  return int((pair >> (16 * half_index)) & 0x7fffU);
}

struct Fp8Scale {
  float scale, inverse;
};

FUNCTION Fp8Scale scale_for(int largest) {
  const unsigned size = unsigned(larger(largest, 40 << 7));
  const unsigned quotient = (448U << 14) / (128U + size % 128U);
  const float inverse = float(quotient) / 2048.0F;
  return {largest >= 0x7f80 ? as_float(0x7fc00000U) : as_float(size << 16) * (1.0F / 448.0F),
          inverse * as_float(unsigned(258 - int(size >> 7)) << 23)};
}

FUNCTION void store_codes(DEVICE int* to, Vec8 vec, float inverse) {
  unsigned long codes = 0;
  UNROLL for (int i = 0; i < 8; i += 4) {
    const unsigned word = pack_e4m3(inverse * vec.value[i], inverse * vec.value[i + 1]) |
                          (pack_e4m3(inverse * vec.value[i + 2], inverse * vec.value[i + 3]) << 16);
    // The carry keeps the sign of each code that is not zero.
    codes |= static_cast<unsigned long>(word & (((word & 0x7f7f7f7fU) + 0x7f7f7f7fU) | 0x7f7f7f7fU))
             << (8 * i);
  }
  *reinterpret_cast<DEVICE unsigned long*>(to) = codes;
}

// Rounds the group's row, of which each thread holds every THREADS-th vector, with zeros beyond the width.
template <int kVecs>
FUNCTION void round_held_row(Thread t, GROUP Reduction& shared, LOCAL const Chunk* held, int width,
                             DEVICE int* words, DEVICE float* scales) {
  int largest = 0;
  UNROLL for (int i = 0; i < kVecs; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) largest = larger(largest, size_in_pair(held[i].word[j / 2], j % 2));
  }
  const Fp8Scale found = scale_for(int(group_maximum(t, shared, float(largest))));
  if (t.index == 0) scales[t.group_x] = found.scale;
  UNROLL for (int i = 0; i < kVecs; ++i) {
    const int col = 8 * (i * THREADS + t.index);
    if (col < width) store_codes(words + col / 4, to_vec(held[i]), found.inverse);
  }
}
