#pragma once

// The scalars of products and attention, under the rules of params.h.

struct MatmulParams {
  long a_stride, b_stride, extra_a_stride, extra_b_stride, out_stride, partial_stride;
  int m, n, k, extra_k;
  int splits;  // parts of k, each with groups of its own
  int accumulate;
  float scale;
};

struct AttentionParams {
  long q_stride, k_stride, v_stride, out_stride;
  long grad_out_stride, grad_q_stride, grad_k_stride, grad_v_stride;
  long statistics_stride;  // of log_sum_exp and of delta
  int queries, keys;
  int heads_per_kv_head;
  float scale;
};
