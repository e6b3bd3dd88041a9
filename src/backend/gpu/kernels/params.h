#pragma once

// Each kernel's scalars, compiled by both the host and the GPU. `long` has 64 bits on both. Strides are in
// elements. Wide members come first, so that no compiler is left to choose a padding.

struct NormParams {
  long x_stride, addend_stride, sum_stride, grad_out_stride, out_stride;
  int width;
  int has_addend;
  float epsilon;
};

struct RopeParams {
  long rows, x_stride, table_stride;
  int heads, head_size, pairs;
  int vec_size;  // pairs that one thread rotates
  int adjacent;
  float sign;
};

struct HeadsParams {
  long stride[3];  // of the matrices that have a row for each token, in the order of the kernel's buffers
  long table_stride, keys_stride, values_stride;
  int heads, kv_heads, head_size, pairs;
  int vec_size;  // values in each of a thread's two vectors
  int lanes;     // that share a head: a power of two
  int has_norm, in_place;
  float epsilon;
};

struct ScaleBiasCapParams {
  long rows, cols, stride;
  int has_bias;
  float scale, soft_cap;
};

struct DropoutParams {
  long rows, cols, x_stride, out_stride;
  unsigned stream;
  unsigned threshold;  // hashes below it are dropped
  int accumulate;
  float scale;
};

struct AttentionPassParams {
  long q_stride, k_stride, v_stride, out_stride;
  long grad_out_stride, grad_q_stride, grad_k_stride, grad_v_stride;
  long statistics_stride;  // of log_sum_exp and of delta
  int queries, keys;
  int kv_heads, heads_per_kv_head;
  float scale, soft_cap;
};

// The partials of CachedAttention are each split's result, [query][head][split][width], then the base-2
// logarithms of their denominators, [query][head][split], then how many splits each query has used.
struct SplitParams {
  long out_stride, totals_start, used_start;
  int heads, head_size;
  int width;  // the head size, rounded up to four
  int splits;
  int sharers;  // lanes that share the splits of four values: a power of two
};

struct CachedAttentionParams {
  SplitParams split;
  long q_stride, keys_stride, values_stride;
  int heads_per_kv_head;
  int least_steps;  // in every split but a query's last
  float scale, soft_cap;
};

struct LogitPenaltyParams {
  long count;
};

struct SampleParams {
  long logits_stride, settings_stride;
  int vocabulary;
  int summaries;  // for each row
};

struct SwiGluParams {
  long rows, cols, gate_stride, up_stride, out_stride;
};

// The arrays are in the order of the kernel's buffers.
struct LoraParams {
  long stride[3];         // of the large matrices
  long factor_stride[2];  // of a or b
  long thin_stride[3];    // of t or u
  long down_start;        // in the partials, which begin with the products across
  int rows, cols, rank;
  int jump;  // rows from one of a group's steps to its next
};

// One result of sum_partials, from `slices` matrices that are `slice_stride` apart.
struct PartialSum {
  long start, slice_stride, from_stride, to_stride;
  int rows, cols, slices;
  int sharers;  // threads that share the slices of four values: a power of two
  int first_group, end_group;
  float scale;
};

struct PartialSumsParams {
  PartialSum across[2], down[3];
};

struct RowsParams {
  long rows, cols, from_stride, to_stride;
  int slices;  // copy: `from` is this many matrices, one under the other, to be summed
  int accumulate;
  float scale;
};

struct CrossEntropyParams {
  long stride;
  int vocabulary;
  int write_gradient;
  float soft_cap;
};

struct SumParams {
  long count;
  long per_group;
  int square;
};

struct AdamWParams {
  long count;
  int has_working;
  float max_norm, beta1, beta2, epsilon;
  float decay;              // 1 - learning rate * weight decay
  float step_size;          // learning rate / (1 - beta1^step)
  float second_correction;  // 1 / sqrt(1 - beta2^step)
};
