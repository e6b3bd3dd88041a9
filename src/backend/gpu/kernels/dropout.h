#pragma once

// ops::DropoutMask, for the kernels that apply one.

FUNCTION unsigned mix_bits(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

FUNCTION unsigned seed_of_row(int key, unsigned stream) { return mix_bits(unsigned(key) + mix_bits(stream)); }

// Ones in the halves that are kept of a row's `pair`-th pair of values.
FUNCTION unsigned kept_halves(unsigned seed, int pair, unsigned threshold) {
  const unsigned hash = mix_bits(seed + unsigned(pair));
  return ((hash << 16) >= (threshold << 16) ? 0xffffU : 0U) | (hash >= (threshold << 16) ? 0xffff0000U : 0U);
}

FUNCTION Chunk drop_values(Chunk vec, unsigned seed, int col, unsigned threshold) {
  UNROLL for (int i = 0; i < 4; ++i) vec.word[i] &= kept_halves(seed, col / 2 + i, threshold);
  return vec;
}
