#pragma once

// The scalars of products and attention, under the rules of params.h.

// Where the parts of a quantised matrix are, in bytes. base/quantized.h gives their meaning.
struct CodesParams {
  long row_length;  // codes from the start of one row to the next
  long scale_codes;
  long scales;  // f32: of each group of blocks if `nested`, otherwise of each block or row
  long tables;
  int nested;
  float one;
};

struct DequantizeParams {
  CodesParams codes;
  long to_stride;
  int rows, cols;
};

struct MatmulParams {
  CodesParams codes;
  long a_stride, b_stride, extra_a_stride, extra_b_stride, out_stride, partial_stride;
  int m, n, k, extra_k;
  int splits, part_k;  // parts of k, each with groups of its own, and their length
  int accumulate;
  float scale;
};

struct AttentionParams {
  long q_stride, k_stride, v_stride, out_stride;
  long grad_out_stride, grad_q_stride, grad_k_stride, grad_v_stride;
  long statistics_stride;  // of log_sum_exp and of delta
  int queries, keys;
  int kv_heads, heads_per_kv_head;
  float scale;
};
