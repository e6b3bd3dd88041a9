#pragma once

// ops::Rope. A thread rotates p.run pairs of one head: a whole run of values where heads keep runs aligned,
// and otherwise fewer, which load_run and store_run move one by one.

typedef RopeParams Params;
typedef Reduction Shared;

FUNCTION void rope(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* x, DEVICE const float* table,
                   DEVICE const int* positions) {
  const int per_head = ceil_div(p.pairs, p.run);
  const int per_row = per_head * p.heads;
  const long row = index_in_grid(t) / per_row;
  if (row >= p.rows) return;
  const int in_row = int(index_in_grid(t) - row * per_row);
  const int pair = in_row % per_head * p.run;
  const int count = smaller(p.run, p.pairs - pair);

  x += row * p.x_stride + in_row / per_head * p.head_size;
  table += positions[row] * p.table_stride + pair;
  const Run cosine = load_run(table, count);
  const Run sine = load_run(table + p.pairs, count);

  if (p.adjacent != 0) {
    Run both = load_run(x + 2 * pair, 2 * count);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float u = both.value[2 * i];
      const float v = both.value[2 * i + 1];
      both.value[2 * i] = u * cosine.value[i] - p.sign * v * sine.value[i];
      both.value[2 * i + 1] = v * cosine.value[i] + p.sign * u * sine.value[i];
    }
    store_run(x + 2 * pair, both, 2 * count);
    return;
  }
  Run first = load_run(x + pair, count);
  Run second = load_run(x + p.pairs + pair, count);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float u = first.value[i];
    const float v = second.value[i];
    first.value[i] = u * cosine.value[i] - p.sign * v * sine.value[i];
    second.value[i] = v * cosine.value[i] + p.sign * u * sine.value[i];
  }
  store_run(x + pair, first, count);
  store_run(x + p.pairs + pair, second, count);
}
