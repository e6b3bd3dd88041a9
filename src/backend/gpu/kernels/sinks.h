#pragma once

// ops::AddSinks. A thread takes one head of one query.

struct SinksParams {
  long rows, out_stride, statistics_stride;
  int heads, head_size;
};

#ifdef ON_GPU

FUNCTION void add_sinks(Thread t, SinksParams p, GROUP Reduction& /*shared*/, DEVICE bf16* out,
                        DEVICE float* log_sum_exp, DEVICE const float* sinks) {
  const long row = place_in_grid(t, p.heads).row;
  const long head = place_in_grid(t, p.heads).in_row;
  if (row >= p.rows) return;
  log_sum_exp += head * p.statistics_stride + row;
  const float highest = maximum(*log_sum_exp, sinks[head]);
  const float of_keys = exponential(*log_sum_exp - highest);
  const float total = of_keys + exponential(sinks[head] - highest);
  *log_sum_exp = highest + logarithm(total);

  out += row * p.out_stride + head * p.head_size;
  const int vec_size = p.head_size % 8 == 0 ? 8 : 4;  // shorter vectors need no alignment
  NO_UNROLL for (int col = 0; col < p.head_size; col += vec_size) {
    const int count = smaller(vec_size, p.head_size - col);
    store_scaled_vec(out + col, load_vec(out + col, count), count, of_keys / total, 0);
  }
}

#endif
