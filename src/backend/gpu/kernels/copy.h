#pragma once

// ops::Copy, Clear, GatherRows, its backward pass and SumRows. dequantize.h has those from a quantised
// matrix.

struct RowsParams {
  long rows, cols, from_stride, to_stride;
  int slices;  // copy: `from` is this many matrices, one under the other, to be summed
  int accumulate;
  float scale;
};

#ifdef ON_GPU

// With several slices, this is the kernel that adds up the parts of a split product, in order.
template <typename From, typename To>
FUNCTION void copy_rows(Thread t, RowsParams p, GROUP Reduction& /*shared*/, DEVICE const From* from,
                        DEVICE To* to) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  from += at.row * p.from_stride + at.col;
  Vec8 sum = load_vec(from, at.count);
  for (int slice = 1; slice < p.slices; ++slice)
    sum = add_vecs(sum, load_vec(from + slice * p.rows * p.from_stride, at.count));
  store_scaled_vec(to + at.row * p.to_stride + at.col, sum, at.count, p.scale, p.accumulate);
}

template <typename To>
FUNCTION void clear_rows(Thread t, RowsParams p, GROUP Reduction& /*shared*/, DEVICE To* to) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row < p.rows) store_vec(to + at.row * p.to_stride + at.col, zero_vec(), at.count);
}

FUNCTION void gather_rows(Thread t, RowsParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* table,
                          DEVICE const int* index, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  store_vec(out + at.row * p.to_stride + at.col,
            load_vec(table + index[at.row] * p.from_stride + at.col, at.count), at.count);
}

// A group for each row of grad_out. The first row with an index adds up all those that have it, so there
// are no atomics and the order is fixed.
template <typename To>
FUNCTION void gather_rows_backward(Thread t, RowsParams p, GROUP Reduction& shared,
                                   DEVICE const bf16* grad_out, DEVICE const int* index,
                                   DEVICE To* grad_table) {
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
    Vec8 sum = zero_vec();
    for (long other = row; other < end; ++other) {
      if (index[other] == entry)
        sum = add_vecs(sum, load_vec(grad_out + other * p.from_stride + col, p.cols - col));
    }
    store_scaled_vec(grad_table + entry * p.to_stride + col, sum, p.cols - col, 1.0F, 1);
  }
}

FUNCTION void sum_rows(Thread t, RowsParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* from,
                       DEVICE const int* starts, DEVICE const int* members, DEVICE bf16* out) {
  enum { kInFlight = 4 };
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const int end = starts[at.row + 1];
  Vec8 sum = zero_vec();
  NO_UNROLL for (int first = starts[at.row]; first < end; first += kInFlight) {
    Chunk parts[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      const long row = members[smaller(first + i, end - 1)];
      parts[i] = first + i < end ? fetch_vec(from + row * p.from_stride + at.col, at.count) : empty_chunk();
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) sum = add_vecs(sum, to_vec(parts[i]));
  }
  store_vec(out + at.row * p.to_stride + at.col, sum, at.count);
}

#endif
