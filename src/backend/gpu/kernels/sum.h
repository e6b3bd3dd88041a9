#pragma once

// ops::SumOfSquares, in two launches: each group sums a stretch of squares, then one group sums those sums.

typedef SumParams Params;
typedef Reduction Shared;

FUNCTION void sum_stretches(Thread t, Params p, GROUP Shared& shared, DEVICE const float* x,
                            DEVICE float* sums) {
  const long begin = t.group_x * p.per_group;
  float sum = 0.0F;
  for (long at = begin + 8 * t.index; at < begin + p.per_group && at < p.count; at += 8 * THREADS) {
    const Vec8 vec = load_vec(x + at, p.count - at);
    UNROLL for (int i = 0; i < 8; ++i) sum += p.square != 0 ? vec.value[i] * vec.value[i] : vec.value[i];
  }
  sum = group_sum(t, shared, sum);
  if (t.index == 0) sums[t.group_x] = sum;
}
