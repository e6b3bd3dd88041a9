#pragma once

// ops::Rope. A thread rotates p.vec_size pairs of one head: a whole vector of values where heads keep vectors
// aligned, and otherwise fewer, which load_vec and store_vec move one by one.

typedef RopeParams Params;
typedef Reduction Shared;

FUNCTION void rope(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* x, DEVICE const float* table,
                   DEVICE const int* positions) {
  const int per_head = ceil_div(p.pairs, p.vec_size);
  const int per_row = per_head * p.heads;
  const long row = index_in_grid(t) / per_row;
  if (row >= p.rows) return;
  const int in_row = int(index_in_grid(t) - row * per_row);
  const int pair = in_row % per_head * p.vec_size;
  const int count = smaller(p.vec_size, p.pairs - pair);

  x += row * p.x_stride + in_row / per_head * p.head_size;
  table += positions[row] * p.table_stride + pair;
  const Vec8 cosine = load_vec(table, count);
  const Vec8 sine = load_vec(table + p.pairs, count);

  if (p.adjacent != 0) {
    Vec8 both = load_vec(x + 2 * pair, 2 * count);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float u = both.value[2 * i];
      const float v = both.value[2 * i + 1];
      both.value[2 * i] = u * cosine.value[i] - p.sign * v * sine.value[i];
      both.value[2 * i + 1] = v * cosine.value[i] + p.sign * u * sine.value[i];
    }
    store_vec(x + 2 * pair, both, 2 * count);
    return;
  }
  Vec8 first = load_vec(x + pair, count);
  Vec8 second = load_vec(x + p.pairs + pair, count);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float u = first.value[i];
    const float v = second.value[i];
    first.value[i] = u * cosine.value[i] - p.sign * v * sine.value[i];
    second.value[i] = v * cosine.value[i] + p.sign * u * sine.value[i];
  }
  store_vec(x + pair, first, count);
  store_vec(x + p.pairs + pair, second, count);
}
