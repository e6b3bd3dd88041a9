#pragma once

// One wave adds the product of two 16x16 matrices to a third. The result is right only if the GPU spreads a
// simdgroup_matrix over its lanes as tiles.h assumes. `matrices` holds the three, and the last is replaced.

struct Params {
  int stride;
};

struct Shared {
  int unused;
};

FUNCTION int index_of(Thread t, Params p, int matrix, int element) {
  return (16 * matrix + row_of(t.lane, slot_of(element))) * p.stride + column_of(t.lane, element);
}

FUNCTION void probe_tiles(Thread t, Params p, threadgroup Shared& /*shared*/, device float* matrices) {
  TileA a;
  TileB b;
  TileC c;
  UNROLL for (int e = 0; e < 8; ++e) {
    a.matrix.value[e] = matrices[index_of(t, p, 0, e)];
    b.matrix.value[e] = matrices[index_of(t, p, 1, e)];
    c.value[e] = matrices[index_of(t, p, 2, e)];
  }
  multiply_add(c, a, b);
  UNROLL for (int e = 0; e < 8; ++e) matrices[index_of(t, p, 2, e)] = c.value[e];
}

ENTRY(temper_probe_tiles, probe_tiles, (BUFFER(1, float)), (buffer1))
