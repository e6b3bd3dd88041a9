#pragma once

// ops::Dropout.

typedef DropoutParams Params;
typedef Reduction Shared;

FUNCTION unsigned mix_bits(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

FUNCTION void dropout(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
                      DEVICE const int* keys, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  Vec8 vec = load_vec(x + at.row * p.x_stride + at.col, count);
  const unsigned first = mix_bits(unsigned(keys[at.row]) + mix_bits(p.stream)) + unsigned(at.col);
  UNROLL for (int i = 0; i < 8; ++i) {
    if (mix_bits(first + unsigned(i)) < p.threshold) vec.value[i] = 0.0F;
  }
  store_scaled_vec(out + at.row * p.out_stride + at.col, vec, count, p.scale, p.accumulate);
}
