#pragma once

// ops::Copy and GatherRows from a quantised matrix of WEIGHT_TYPE. In a copy, a group takes VECS_PER_THREAD *
// THREADS consecutive vectors of eight values, counted along the rows, and each thread starts all its loads
// before it decodes any.
// Constants, such as: WEIGHT_TYPE=101 VECS_PER_THREAD=2

#include "backend/gpu/kernels/codes.h"

struct DequantizeParams {
  CodesParams codes;
  long to_stride;
  int rows, cols;
};

#ifdef ON_GPU

typedef DequantizeParams Params;
typedef CodeTables<WEIGHT_TYPE> Shared;

FUNCTION void dequantize_ragged(Thread t, Params p, GROUP Shared& tables, DEVICE const unsigned char* from,
                                DEVICE bf16* to, unsigned first, unsigned across) {
  load_tables(t, p.codes, from, tables);
  NO_UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const int row = int((first + i * THREADS) / across);
    const int col = int((first + i * THREADS) % across * 8);
    if (row >= p.rows) return;
    const Chunk chunk = decode_any_vec<WEIGHT_TYPE>(p.codes, tables.entry, from, row, col, p.cols - col);
    UNROLL for (int e = 0; e < 8; ++e) {
      if (col + e < p.cols) to[row * p.to_stride + col + e] = bf16(chunk.word[e / 2] >> (e % 2 * 16));
    }
  }
}

FUNCTION void dequantize(Thread t, Params p, GROUP Shared& tables, DEVICE const unsigned char* from,
                         DEVICE bf16* to) {
  const unsigned first = unsigned(t.group_x) * (VECS_PER_THREAD * THREADS) + t.index;
  const unsigned across = ceil_div(p.cols, 8);
  if (!is_gguf(WEIGHT_TYPE) && p.cols % 8 != 0)
    return dequantize_ragged(t, p, tables, from, to, first, across);

  int row[VECS_PER_THREAD];
  int col[VECS_PER_THREAD];
  Codes<WEIGHT_TYPE, 1> codes[VECS_PER_THREAD];
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const GridPlace at = place_of_index(first + i * THREADS, across);
    row[i] = int(at.row);
    col[i] = 8 * at.in_row;
    codes[i] =
        load_codes<WEIGHT_TYPE, 1>(p.codes, from, code_place(p.codes, smaller(row[i], p.rows - 1), col[i]));
  }
  load_tables(t, p.codes, from, tables);
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const Scales<1> scales = scales_of(p.codes, tables.entry, codes[i]);
    const Chunk chunk = decode_vec(tables.entry, codes[i], 0, scales);
    if (row[i] < p.rows) store_chunk(to + row[i] * p.to_stride + col[i], chunk);
  }
}

// For GGUF's types, which have whole vectors and no tables.
FUNCTION void gather_quantized(Thread t, Params p, GROUP Shared& tables, DEVICE const unsigned char* table,
                               DEVICE const int* index, DEVICE bf16* out) {
  const Place at = place_of_vec(t, p.cols);
  if (at.row >= p.rows) return;
  store_chunk(out + at.row * p.to_stride + at.col,
              decode_any_vec<WEIGHT_TYPE>(p.codes, tables.entry, table, index[at.row], int(at.col), 8));
}

#endif
