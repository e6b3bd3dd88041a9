#pragma once

// Adds up the partial results that a kernel of lora.h leaves, in a fixed order.

// One result of sum_partials, from `slices` matrices that are `slice_stride` apart.
struct PartialSum {
  long start, slice_stride, from_stride, to_stride;
  int rows, cols, slices;
  int sharers;  // threads that share the slices of four values: a power of two
  int first_group, end_group;
  float scale;
};

struct PartialSumsParams {
  PartialSum across[3], down[3];
};

#ifdef ON_GPU

struct alignas(16) ThreadSums {
  float value[4 * THREADS];
};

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

// Finishes all the products of a kernel of lora.h. Products across replace their results, and products
// down add to theirs.
FUNCTION void sum_partials(Thread t, PartialSumsParams p, GROUP ThreadSums& shared,
                           DEVICE const float* partials, DEVICE bf16* across_0, DEVICE bf16* across_1,
                           DEVICE bf16* across_2, DEVICE float* down_0, DEVICE float* down_1,
                           DEVICE float* down_2) {
  sum_partial(t, p.across[0], shared, partials, across_0, 0);
  sum_partial(t, p.across[1], shared, partials, across_1, 0);
  sum_partial(t, p.across[2], shared, partials, across_2, 0);
  sum_partial(t, p.down[0], shared, partials, down_0, 1);
  sum_partial(t, p.down[1], shared, partials, down_1, 1);
  sum_partial(t, p.down[2], shared, partials, down_2, 1);
}

#endif
