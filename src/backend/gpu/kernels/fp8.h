#pragma once

// ops::RoundToFp8. fp8_matmul.h has the product.
// Constants, such as: VECS_PER_THREAD=2

enum { kRoundedColumns = 32 };  // of each group, when it transposes

struct RoundParams {
  long x_stride, words_stride;
  int rows, cols;  // of x
};

#ifdef ON_GPU
#include "backend/gpu/kernels/fp8_codes.h"

#ifdef VECS_PER_THREAD

// A group holds its row in registers.
FUNCTION void round_rows(Thread t, RoundParams p, GROUP Reduction& shared, DEVICE const bf16* x,
                         DEVICE int* words, DEVICE float* scales) {
  x += t.group_x * p.x_stride;
  words += t.group_x * p.words_stride;
  Chunk held[VECS_PER_THREAD];
  UNROLL for (int i = 0; i < VECS_PER_THREAD; ++i) {
    const int col = 8 * (i * THREADS + t.index);
    held[i] = col < p.cols ? load_chunk(x + col) : empty_chunk();
  }
  round_held_row<VECS_PER_THREAD>(t, shared, held, p.cols, words, scales);
}

#endif

enum { kLanesAcross = kRoundedColumns / 8, kRowsAtOnce = 8 * THREADS / kLanesAcross };

struct ColumnSizes {
  int of_wave[kWaves][kRoundedColumns];
};

struct Square {
  Chunk row[8];
};

FUNCTION Square fetch_square(RoundParams p, DEVICE const bf16* x, int row, int col) {
  Square square;
  UNROLL for (int i = 0; i < 8; ++i) square.row[i] =
      fetch_vec(x + (row + i) * p.x_stride + col, p.cols - col);
  return square;
}

// A group goes down its columns twice, with 8 x 8 values at a time in each thread.
FUNCTION void round_columns(Thread t, RoundParams p, GROUP ColumnSizes& shared, DEVICE const bf16* x,
                            DEVICE int* words, DEVICE float* scales) {
  const int own = t.index % kLanesAcross * 8;
  const int col = t.group_x * kRoundedColumns + own;
  const int first_row = t.index / kLanesAcross * 8;
  int largest[8] = {};
  NO_UNROLL for (int row = first_row; row < p.rows; row += kRowsAtOnce) {
    const Square square = fetch_square(p, x, row, col);
    UNROLL for (int i = 0; i < 64; ++i) {
      largest[i % 8] = larger(largest[i % 8], size_in_pair(square.row[i / 8].word[i % 8 / 2], i % 2));
    }
  }
  UNROLL for (int j = 0; j < 8; ++j) {
    UNROLL for (int mask = kLanesAcross; mask < WAVE; mask *= 2) {
      largest[j] = larger(largest[j], int(shuffle_xor(float(largest[j]), mask)));
    }
    if (t.lane < kLanesAcross) shared.of_wave[t.wave][own + j] = largest[j];
  }
  barrier();
  float inverse[8];
  UNROLL for (int j = 0; j < 8; ++j) {
    UNROLL for (int wave = 0; wave < kWaves; ++wave) largest[j] =
        larger(largest[j], shared.of_wave[wave][own + j]);
    const Fp8Scale found = scale_for(largest[j]);
    inverse[j] = found.inverse;
    if (first_row == 0 && col + j < p.cols) scales[col + j] = found.scale;
  }
  NO_UNROLL for (int row = first_row; row < p.rows; row += kRowsAtOnce) {
    const Square square = fetch_square(p, x, row, col);
    UNROLL for (int j = 0; j < 8; ++j) {
      Vec8 column;
      UNROLL for (int i = 0; i < 8; ++i) column.value[i] = to_vec(square.row[i]).value[j];
      if (col + j < p.cols) store_codes(words + (col + j) * p.words_stride + row / 4, column, inverse[j]);
    }
  }
}

#endif
