#pragma once

// Ops that move rows: ops::Copy, Clear, GatherRows and its backward pass; and sums of the partial results of
// products.

#ifdef PARTIAL_SUMS
typedef PartialSumsParams Params;
#else
typedef RowsParams Params;
#endif
typedef Reduction Shared;

// Also adds up the parts of a split product, in order.
template <typename From, typename To>
FUNCTION void copy_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE const From* from,
                        DEVICE To* to) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  from += at.row * p.from_stride + at.col;
  Run sum = load_run(from, count);
  for (int slice = 1; slice < p.slices; ++slice)
    sum = add_runs(sum, load_run(from + slice * p.rows * p.from_stride, count));
  store_scaled_run(to + at.row * p.to_stride + at.col, sum, count, p.scale, p.accumulate);
}

template <typename To>
FUNCTION void clear_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE To* to) {
  const Place at = place_of_run(t, p.cols);
  if (at.row < p.rows) store_run(to + at.row * p.to_stride + at.col, zero_run(), p.cols - at.col);
}

FUNCTION void gather_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE const bf16* table,
                          DEVICE const int* index, DEVICE bf16* out) {
  const Place at = place_of_run(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  store_run(out + at.row * p.to_stride + at.col,
            load_run(table + index[at.row] * p.from_stride + at.col, count), count);
}

// A group for each row of grad_out. The first row with an index adds up all those that have it, so there
// are no atomics and the order is fixed.
template <typename To>
FUNCTION void gather_rows_backward(Thread t, RowsParams p, GROUP Shared& shared, DEVICE const bf16* grad_out,
                                   DEVICE const int* index, DEVICE To* grad_table) {
  const int row = t.group_x;
  const int entry = index[row];
  float earlier = 0.0F;
  float later = 0.0F;
  for (int other = t.index; other < p.rows; other += THREADS) {
    if (index[other] != entry) continue;
    earlier += other < row ? 1.0F : 0.0F;
    later += other > row ? 1.0F : 0.0F;
  }
  if (group_sum(t, shared, earlier) > 0.0F) return;
  const long end = group_sum(t, shared, later) > 0.0F ? p.rows : row + 1;

  for (long col = 8 * t.index; col < p.cols; col += 8 * THREADS) {
    Run sum = zero_run();
    for (long other = row; other < end; ++other) {
      if (index[other] == entry)
        sum = add_runs(sum, load_run(grad_out + other * p.from_stride + col, p.cols - col));
    }
    store_scaled_run(grad_table + entry * p.to_stride + col, sum, p.cols - col, 1.0F, 1);
  }
}

// A thread adds up four values of every slice, in order. There are few threads, so each has many loads in
// flight.
template <typename To>
FUNCTION void sum_partial(Thread t, PartialSum p, DEVICE const float* from, DEVICE To* to, int accumulate) {
  enum { kInFlight = 8 };
  if (t.group_x < p.first_group || t.group_x >= p.end_group) return;
  const int index = (t.group_x - p.first_group) * THREADS + t.index;
  const int row = index / ceil_div(p.cols, 4);
  const int col = index % ceil_div(p.cols, 4) * 4;
  if (row >= p.rows) return;
  const int count = smaller(4, p.cols - col);
  from += p.start + row * p.from_stride + col;
  to += row * p.to_stride + col;

  const Run before = accumulate != 0 ? load_run(to, count) : zero_run();
  Run sum = zero_run();
  for (int first = 0; first < p.slices; first += kInFlight) {
    Chunk parts[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      parts[i] = first + i < p.slices ? load_chunk(from + (first + i) * p.slice_stride) : empty_chunk();
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) sum = add_runs(sum, to_run(parts[i], empty_chunk()));
  }
  UNROLL for (int i = 0; i < 4; ++i) sum.value[i] = before.value[i] + p.scale * sum.value[i];
  store_run(to, sum, count);
}

// Finishes all the products of a kernel of lora.h. Those across replace their results, and those down add to
// theirs.
FUNCTION void sum_partials(Thread t, PartialSumsParams p, GROUP Shared& /*shared*/,
                           DEVICE const float* partials, DEVICE bf16* across_0, DEVICE bf16* across_1,
                           DEVICE float* down_0, DEVICE float* down_1, DEVICE float* down_2) {
  sum_partial(t, p.across[0], partials, across_0, 0);
  sum_partial(t, p.across[1], partials, across_1, 0);
  sum_partial(t, p.down[0], partials, down_0, 1);
  sum_partial(t, p.down[1], partials, down_1, 1);
  sum_partial(t, p.down[2], partials, down_2, 1);
}
