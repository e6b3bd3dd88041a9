#pragma once

// The second half of ops::CachedAttention: the mean of a query's splits, each weighed by its softmax's
// denominator. group_y is the query. Four values of a head belong to p.sharers neighbouring lanes, which take
// up to kSplitsPerSharer splits each, so that all loads start together.

// The partials of CachedAttention are each split's result, [query][head][split][width], then the base-2
// logarithms of their denominators, [query][head][split], then how many splits each query has used.
struct SplitParams {
  long out_stride, totals_start, used_start;
  int heads, head_size;
  int width;  // the head size, rounded up to four
  int splits;
  int sharers;  // lanes that share the splits of four values: a power of two
};

enum { kSplitsPerSharer = 4 };

#ifdef ON_GPU

FUNCTION void merge_splits(Thread t, SplitParams p, GROUP Reduction& /*shared*/, DEVICE const float* partials,
                           DEVICE bf16* out) {
  const int used = int(partials[p.used_start + t.group_y]);
  const int index = t.group_x * THREADS + t.index;
  const int sharer = index % p.sharers;
  const int head = index / p.sharers / (p.width / 4);
  const int col = index / p.sharers % (p.width / 4) * 4;
  const long first = (long(t.group_y) * p.heads + smaller(head, p.heads - 1)) * p.splits;
  if (used == 1) return;

  float log_totals[kSplitsPerSharer];
  Chunk means[kSplitsPerSharer];
  UNROLL for (int i = 0; i < kSplitsPerSharer; ++i) {
    const long split = first + smaller(i * p.sharers + sharer, used - 1);
    log_totals[i] = partials[p.totals_start + split];
    means[i] = load_chunk(partials + split * p.width + col);
  }
  float highest = log_totals[0];
  UNROLL for (int i = 1; i < kSplitsPerSharer; ++i) highest = maximum(highest, log_totals[i]);
  for (int mask = 1; mask < p.sharers; mask *= 2) highest = maximum(highest, shuffle_xor(highest, mask));

  float total = 0.0F;
  Vec8 sum = zero_vec();
  UNROLL for (int i = 0; i < kSplitsPerSharer; ++i) {
    const float weight = i * p.sharers + sharer < used ? power_of_two(log_totals[i] - highest) : 0.0F;
    total += weight;
    UNROLL for (int j = 0; j < 4; ++j) sum.value[j] += weight * as_float(means[i].word[j]);
  }
  for (int mask = 1; mask < p.sharers; mask *= 2) {
    total += shuffle_xor(total, mask);
    UNROLL for (int j = 0; j < 4; ++j) sum.value[j] += shuffle_xor(sum.value[j], mask);
  }
  if (sharer != 0 || head >= p.heads) return;
  const float inverse = reciprocal(total);
  UNROLL for (int j = 0; j < 4; ++j) sum.value[j] *= inverse;
  store_ragged_vec(out + t.group_y * p.out_stride + head * p.head_size + col, sum,
                   smaller(4, p.head_size - col));
}

#endif
