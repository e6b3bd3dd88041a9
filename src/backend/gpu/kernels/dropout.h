#pragma once

// ops::DropoutMask, for the kernels that apply one.

FUNCTION unsigned mix_bits(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

struct RowMask {
  unsigned factor, key, threshold;
};

FUNCTION RowMask mask_of_row(int key, unsigned stream, unsigned threshold) {
  return {mix_bits(unsigned(key) + mix_bits(stream)), unsigned(key), threshold};
}

FUNCTION bool is_kept(RowMask mask, int col) {
  const unsigned spread = unsigned(col + 1) * 0x9e3779b9U;
  return mask.factor * (spread ^ (spread >> 15)) + mask.key >= mask.threshold;
}

FUNCTION Chunk drop_values(Chunk vec, RowMask mask, int col) {
  UNROLL for (int i = 0; i < 8; ++i) {
    if (!is_kept(mask, col + i)) vec.word[i / 2] &= i % 2 == 0 ? 0xffff0000U : 0xffffU;
  }
  return vec;
}
