#pragma once

// Ops that move rows: ops::Copy, Clear, GatherRows and its backward pass; and sums of the partial results of
// products.

struct alignas(16) ThreadSums {
  float value[4 * THREADS];
};

#ifdef PARTIAL_SUMS
using Params = PartialSumsParams;
using Shared = ThreadSums;
#else
using Params = RowsParams;
using Shared = Reduction;
#endif

// Also adds up the parts of a split product, in order.
template <typename From, typename To>
FUNCTION void copy_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE const From* from,
                        DEVICE To* to) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  from += at.row * p.from_stride + at.col;
  Vec8 sum = load_vec(from, count);
  for (int slice = 1; slice < p.slices; ++slice)
    sum = add_vecs(sum, load_vec(from + slice * p.rows * p.from_stride, count));
  store_scaled_vec(to + at.row * p.to_stride + at.col, sum, count, p.scale, p.accumulate);
}

template <typename To>
FUNCTION void clear_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE To* to) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row < p.rows) store_vec(to + at.row * p.to_stride + at.col, zero_vec(), p.cols - at.col);
}

FUNCTION void gather_rows(Thread t, RowsParams p, GROUP Shared& /*shared*/, DEVICE const bf16* table,
                          DEVICE const int* index, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  const long count = p.cols - at.col;
  store_vec(out + at.row * p.to_stride + at.col,
            load_vec(table + index[at.row] * p.from_stride + at.col, count), count);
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

FUNCTION Chunk first_four(Vec8 vec) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) chunk.word[i] = as_bits(vec.value[i]);
  return chunk;
}

// Four values of every `step`th slice, from `first` on.
FUNCTION Vec8 sum_slices(PartialSum p, DEVICE const float* from, int first, int step) {
  enum { kInFlight = 8 };
  Vec8 sum = zero_vec();
  NO_UNROLL for (; first < p.slices; first += kInFlight * step) {
    Chunk parts[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      const int slice = first + i * step;
      parts[i] = slice < p.slices ? load_chunk(from + slice * p.slice_stride) : empty_chunk();
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) sum = add_vecs(sum, to_vec(parts[i], empty_chunk()));
  }
  return sum;
}

// A small result may have hundreds of slices, so p.sharers threads share each four values. The first of them
// adds the others' sums to its own, in order.
template <typename To>
FUNCTION void sum_partial(Thread t, PartialSum p, GROUP ThreadSums& shared, DEVICE const float* from,
                          DEVICE To* to, int accumulate) {
  if (t.group_x < p.first_group || t.group_x >= p.end_group) return;
  const int owners = THREADS / p.sharers;
  const int index = (t.group_x - p.first_group) * owners + t.index % owners;
  const int row = index / ceil_div(p.cols, 4);
  const int col = index % ceil_div(p.cols, 4) * 4;
  const bool owns = row < p.rows && t.index < owners;
  const int count = smaller(4, p.cols - col);
  to += row * p.to_stride + col;

  const bool whole = sizeof(To) == 4 && count == 4;  // four values are a chunk
  Vec8 before = zero_vec();
  if (owns && accumulate != 0) before = whole ? to_vec(load_chunk(to), empty_chunk()) : load_vec(to, count);
  Vec8 sum = zero_vec();
  if (row < p.rows)
    sum = sum_slices(p, from + p.start + row * p.from_stride + col, t.index / owners, p.sharers);
  store_chunk(shared.value + 4 * t.index, first_four(sum));
  barrier();
  if (!owns) return;

  for (int other = t.index + owners; other < THREADS; other += owners) {
    sum = add_vecs(sum, to_vec(load_chunk(shared.value + 4 * other), empty_chunk()));
  }
  UNROLL for (int i = 0; i < 4; ++i) sum.value[i] = before.value[i] + p.scale * sum.value[i];
  if (whole) return store_chunk(to, first_four(sum));
  store_vec(to, sum, count);
}

// Finishes all the products of a kernel of lora.h. Those across replace their results, and those down add to
// theirs.
FUNCTION void sum_partials(Thread t, PartialSumsParams p, GROUP ThreadSums& shared,
                           DEVICE const float* partials, DEVICE bf16* across_0, DEVICE bf16* across_1,
                           DEVICE float* down_0, DEVICE float* down_1, DEVICE float* down_2) {
  sum_partial(t, p.across[0], shared, partials, across_0, 0);
  sum_partial(t, p.across[1], shared, partials, across_1, 0);
  sum_partial(t, p.down[0], shared, partials, down_0, 1);
  sum_partial(t, p.down[1], shared, partials, down_1, 1);
  sum_partial(t, p.down[2], shared, partials, down_2, 1);
}
