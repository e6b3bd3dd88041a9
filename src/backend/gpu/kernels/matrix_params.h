#pragma once

// The scalars of products, under the rules of params.h.

// How a weight is stored. Both kinds of NF4 are one.
enum { kDense, kNf4, kInt8, kQ80, kQ40, kQ50, kQ4K, kQ5K, kQ6K };

// Where the parts of a quantised matrix are, in bytes. quant/quantized.h and gguf_planes.h give their
// meaning.
struct CodesParams {
  long row_length;  // codes from the start of one row to the next
  long high;
  long scale_codes;
  long scales;  // in NF4, of each group of blocks if `nested`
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

// What a group of project.h has room for.
enum { kMostProjectedRows = 64, kMostNormedWidth = 8192 };

// A weight, or the half of one that is a gate or what it multiplies.
struct ProjectedPart {
  CodesParams codes;
  long lora_stride;
  int type;
  int first_row, rows;   // of the weight and of its lora_b
  int first_col;         // in y
  int first_rank, rank;  // in t
};

struct ProjectParams {
  ProjectedPart part_0, part_1, part_2;
  long x_stride, down_stride, addend_stride, out_stride;
  int first_group_1, first_group_2;  // of the later parts
  int group_rows, token_groups;
  int tokens, width;
  int normed, gated, activation, has_bias, has_addend, out_is_f32;
  int zero, unused;  // see zero_after
  float epsilon, lora_scale;
};
