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

FUNCTION int largest_size(int largest, Chunk vec) {
  UNROLL for (int i = 0; i < 8; ++i) largest = larger(largest, size_in_pair(vec.word[i / 2], i % 2));
  return largest;
}

struct Fp8Scale {
  float scale, inverse;
};

// 448 is 1.75 * 2^8.
FUNCTION Fp8Scale scale_for(int largest) {
  const unsigned exponent = unsigned(larger((largest + 0x1f) >> 7, 40) - 8);
  return {as_float(largest >= 0x7f80 ? 0x7fc00000U : exponent << 23), as_float((254U - exponent) << 23)};
}

// The whole group calls it, with each thread's largest size, for the row that is the group's.
FUNCTION float settle_scale(Thread t, GROUP Reduction& shared, int largest, DEVICE float* scales) {
  const Fp8Scale found = scale_for(int(group_maximum(t, shared, float(largest))));
  if (t.index == 0) scales[t.group_x] = found.scale;
  return found.inverse;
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

// Rounds the group's row, of which each thread has just written every THREADS-th vector.
FUNCTION void round_written_row(Thread t, GROUP Reduction& shared, int largest, DEVICE const bf16* row,
                                int width, DEVICE int* words, DEVICE float* scales) {
  const float inverse = settle_scale(t, shared, largest, scales);
  for (int col = 8 * t.index; col < width; col += 8 * THREADS)
    store_codes(words + col / 4, load_vec(row + col, 8), inverse);
}
