#pragma once

// One wave adds products of 16x16 matrices to another, by every way of making a factor. The result is right
// only if the GPU spreads matrices over its lanes as lanes.h assumes. `matrices` holds a, b, c and d, and d
// gains a b + a c^T + a^T b + d b, and then c is replaced by a c + a b^T.

struct Params {
  int unused;
};

struct alignas(16) Shared {
  bf16 factor[3][256];
};

FUNCTION int index_of(Thread t, int element) {
  return 16 * row_of(t.lane, slot_of(element)) + column_of(t.lane, element);
}

FUNCTION void add_to_both(thread TileC& first, thread TileC& second, TileA a, TileB of_first,
                          TileB of_second) {
#ifdef HAS_TWO_TILES
  multiply_add_two(first, second, a, of_first, of_second);
#else
  multiply_add(first, a, of_first);
  multiply_add(second, a, of_second);
#endif
}

FUNCTION void probe_tiles(Thread t, Params /*p*/, threadgroup Shared& shared, device float* matrices) {
  NO_UNROLL for (int i = t.lane; i < 3 * 256; i += WAVE) shared.factor[i / 256][i % 256] =
      bf16(as_bits(matrices[i]) >> 16);
  barrier();
  TileC c = {};
  TileC d;
  UNROLL for (int e = 0; e < 8; ++e) d.value[e] = matrices[3 * 256 + index_of(t, e)];
  const TileA a = load_a_mk(shared.factor[0], 16, t.lane);
  const TileB b = load_b_kn(shared.factor[1], 16, t.lane);
  multiply_add(d, to_operand(d, t.lane), b);
  multiply_add(d, load_a_km(shared.factor[0], 16, t.lane), b);
  add_to_both(d, c, a, b, load_b_kn(shared.factor[2], 16, t.lane));
  add_to_both(d, c, a, load_b_nk(shared.factor[2], 16, t.lane), load_b_nk(shared.factor[1], 16, t.lane));
  UNROLL for (int e = 0; e < 8; ++e) {
    matrices[2 * 256 + index_of(t, e)] = c.value[e];
    matrices[3 * 256 + index_of(t, e)] = d.value[e];
  }
}

ENTRY(temper_probe_tiles, probe_tiles, (BUFFER(1, float)), (buffer1))
