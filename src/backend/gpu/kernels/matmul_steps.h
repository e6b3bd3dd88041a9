#pragma once

// The scalars, group memory and task of matmul.h's kernel, and how a step of its factors reaches group
// memory.

#include "backend/gpu/kernels/codes.h"

struct MatmulParams {
  CodesParams codes;
  long a_stride, b_stride, extra_a_stride, extra_b_stride, out_stride, partial_stride;
  int m, n, k, extra_k;
  int splits, part_k;  // parts of k, each with groups of its own, and their length
  int accumulate;
  float scale;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/blocks.h"

#ifndef FP8
#define FP8 0
#endif
#ifndef SKIPS_TILES
#define SKIPS_TILES 1
#endif
#ifndef GATHERS_A
#define GATHERS_A 0
#endif

typedef MatmulParams Params;

enum {
  kTilesM = BLOCK_M / WAVES_M / 16,  // in each wave
  kTilesN = BLOCK_N / WAVES_N / 16,
  kRowsA = A_K_FIRST ? BLOCK_K : BLOCK_M,
  kColsA = A_K_FIRST ? BLOCK_M : BLOCK_K,
  kRowsB = B_K_FIRST ? BLOCK_K : BLOCK_N,
  kColsB = B_K_FIRST ? BLOCK_N : BLOCK_K,
  kStrideA = VIA_REGISTERS != 0 ? kColsA + kPad : int(Fetched<kColsA>::kStride),
  kStrideB = VIA_REGISTERS != 0 || WEIGHT_TYPE != kDense ? kColsB + kPad : int(Fetched<kColsB>::kStride),
  kSlices = BLOCK_K / TILE_DEPTH,
  kAhead = STAGES > 1 ? STAGES - 1 : 1,  // steps from the one being multiplied to the one being fetched
  kPairsA = HAS_PAIRED_ROWS != 0 && A_K_FIRST != 0 && Rounds<kRowsA, kColsA>::kCount % 2 == 0,
  kPairsB = HAS_PAIRED_ROWS != 0 && B_K_FIRST != 0 && Rounds<kRowsB, kColsB>::kCount % 2 == 0,
  // In each step a thread decodes kVecsB vectors side by side, in each of kVecRows rows.
  kVecRows = kPairsB != 0 ? 2 : 1,
  kVecsB = Rounds<kRowsB, kColsB>::kCount / kVecRows,
  // Groups go through the result in bands of this many block rows, so that those running at the same time
  // want the same parts of both factors and find them in the cache.
  kBand = 16,
  // Plain tiles and Apple's, which cannot outlive a barrier, come VIA_REGISTERS.
  kLoadsAhead = VIA_REGISTERS == 0 && GATHERS_A == 0 && WEIGHT_TYPE == kDense && WAVES_M > 1 && WAVES_N > 1,
};

typedef Rounds<kRowsA, kColsA> RoundsA;

// The results need room too, for a padded tile of f32 from each wave.
enum { kLeastValuesOfA = 2 * 16 * 20 * kWaves / STAGES - kRowsB * kStrideB };

struct alignas(16) Shared {
  bf16 a[STAGES][kRowsA * kStrideA > kLeastValuesOfA ? kRowsA* kStrideA : kLeastValuesOfA];
  bf16 b[STAGES][kRowsB * kStrideB];
  CodeTables<WEIGHT_TYPE> tables;
};

static_assert(WAVES_M * WAVES_N == kWaves && (VIA_REGISTERS || (STAGES > 1 && HAS_PAIRED_ROWS == 0)),
              "the shape does not add up");
static_assert(Rounds<kRowsA, kColsA>::kAreEven != 0 && Rounds<kRowsB, kColsB>::kAreEven != 0,
              "blocks are copied in parts");
static_assert(WEIGHT_TYPE == kDense || (8 % kVecsB == 0 && kColsB % (8 * kVecsB) == 0),
              "a thread's vecs lie in one block");

// What is left of one product, with its pointers at the group's block. If it is quantised, `b` is the start
// of the matrix, and the block is at (b_row, b_col).
struct Product {
  DEVICE const bf16* a;
  DEVICE const bf16* b;
  long a_stride, b_stride;
  int k;
  bool quantized;
  int b_row, b_col;
};

FUNCTION Product product_at(DEVICE const bf16* a, long a_stride, DEVICE const bf16* b, long b_stride, int k,
                            bool quantized, int row, int col) {
  return {a + (A_K_FIRST ? row : row * a_stride),
          quantized ? b : b + (B_K_FIRST ? col : col * b_stride),
          a_stride,
          b_stride,
          k,
          quantized,
          B_K_FIRST ? 0 : col,
          B_K_FIRST ? col : 0};
}

FUNCTION Product skip(Product product, int k) {
  product.a += A_K_FIRST ? k * product.a_stride : k;
  if (!product.quantized) product.b += B_K_FIRST ? k * product.b_stride : k;
  product.b_row += B_K_FIRST ? k : 0;
  product.b_col += B_K_FIRST ? 0 : k;
  product.k -= k;
  return product;
}

FUNCTION DEVICE const unsigned char* matrix_of(Product product) {
  return reinterpret_cast<DEVICE const unsigned char*>(product.b);
}

// A group's task. The steps of the extra product follow those of the main one.
struct Task {
  Product base, extra;
  int rows, cols;  // of the result, from the block's corner on
  int wave_row, wave_col;
  int base_steps, steps;
  int whole_steps;  // the first ones, in which every vector of eight values is either whole or of no use
  // With GATHERS_A: from base.a to the thread's row of each round, in chunks.
  unsigned a_rows[GATHERS_A != 0 ? int(RoundsA::kCount) : 1];
};

FUNCTION DEVICE const bf16* gathered_chunk(LOCAL const Task& task, DEVICE const void* column, int round) {
  return static_cast<DEVICE const bf16*>(column) + 8L * task.a_rows[GATHERS_A != 0 ? round : 0];
}

// Copies `count` values in those of the thread's rounds that belong to a part, as copy_part does.
template <int kParts>
FUNCTION void gather_part(Thread t, GROUP bf16* to, LOCAL const Task& task, DEVICE const void* column,
                          int count, int part) {
  const int row = row_in_round<kColsA>(t);
  UNROLL for (int round = 0; round < RoundsA::kCount; ++round) {
    if (round % kParts == part && row + round * RoundsA::kDown < task.rows)
      copy_async(to + place_in_round<kColsA, kStrideA>(t, round), gathered_chunk(task, column, round), count);
  }
}

FUNCTION int depth_of_step(LOCAL const Task& task, int step) {
  return smaller(BLOCK_K, step < task.base_steps ? task.base.k - step * BLOCK_K
                                                 : task.extra.k - (step - task.base_steps) * BLOCK_K);
}

// Where the thread's vectors of a quantised b start. Eight threads go down eight rows, or pairs of rows, to
// span all the banks.
FUNCTION int row_of_vecs(Thread t) { return (t.index / (kColsB / kVecsB) * 8 + t.index % 8) * kVecRows; }
FUNCTION int column_of_vecs(Thread t) { return t.index / 8 * 8 * kVecsB % kColsB; }

// Of a whole step. Threads beyond the result's edge take the block's first codes.
FUNCTION CodePlace place_of_codes(Thread t, Params p, LOCAL const Task& task, int step) {
  const Product from = skip(task.base, step * BLOCK_K);
  const int row = B_K_FIRST || row_of_vecs(t) < task.cols ? row_of_vecs(t) : 0;
  const int col = !B_K_FIRST || column_of_vecs(t) < task.cols ? column_of_vecs(t) : 0;
  return code_place(p.codes, from.b_row + row, from.b_col + col);
}

// The thread's part of a step of a quantised b, from its codes to its values.
struct StepCodes {
  Codes<WEIGHT_TYPE, kVecsB> of_row[kVecRows];
};
struct StepScales {
  Scales<kVecsB> of_row[kVecRows];
};
struct Decoded {
  Chunk of_row[kVecRows];
};

FUNCTION StepCodes load_step_codes(Params p, LOCAL const Task& task, CodePlace place) {
  const CodePlace next_row = code_place(p.codes, 1, 0);
  StepCodes codes;
  UNROLL for (unsigned r = 0; r < kVecRows; ++r) codes.of_row[r] = load_codes<WEIGHT_TYPE, kVecsB>(
      p.codes, matrix_of(task.base), {place.vec + r * next_row.vec, place.row + r});
  return codes;
}

FUNCTION StepScales step_scales(Params p, GROUP Shared& shared, LOCAL const StepCodes& codes) {
  StepScales scales;
  UNROLL for (int r = 0; r < kVecRows; ++r) scales.of_row[r] =
      scales_of(p.codes, shared.tables.entry, codes.of_row[r]);
  return scales;
}

FUNCTION Decoded decode_column(GROUP Shared& shared, LOCAL const StepCodes& codes,
                               LOCAL const StepScales& scales, int vec) {
  Decoded values;
  UNROLL for (int r = 0; r < kVecRows; ++r) values.of_row[r] =
      decode_vec(shared.tables.entry, codes.of_row[r], vec, scales.of_row[r]);
  return values;
}

FUNCTION void store_decoded(Thread t, GROUP bf16* block, int vec, LOCAL const Decoded& values) {
  if (kPairsB == 0)
    return store_chunk(block + row_of_vecs(t) * kStrideB + column_of_vecs(t) + 8 * vec, values.of_row[0]);
  store_paired(block + row_of_vecs(t) / 2 * paired_stride(kColsB) + 2 * column_of_vecs(t) + 16 * vec,
               values.of_row[0], values.of_row[kVecRows - 1]);
}

template <int kRows, int kCols, int kStride, bool kPaired>
FUNCTION void fetch_block(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows,
                          int cols) {
  if (kPaired) return copy_paired_block<kRows, kCols>(t, to, from, stride, rows, cols);
  copy_block<kRows, kCols, true, kStride>(t, to, from, stride, rows, cols);
}

// Fetches a step of either product. Unless it is a whole one, zeros arrive for what is beyond the factors'
// edges.
template <bool kMayBeWhole>
FUNCTION void fetch_step(Thread t, Params p, GROUP Shared& shared, LOCAL const Task& task, int step) {
  if (step >= task.steps) return;
  const int stage = step % STAGES;
  const Product from = step < task.base_steps ? skip(task.base, step * BLOCK_K)
                                              : skip(task.extra, (step - task.base_steps) * BLOCK_K);
  if (GATHERS_A != 0 && step < task.base_steps) {
    const int count = larger(0, smaller(8, from.k - column_in_round<kColsA>(t)));
    gather_part<1>(t, shared.a[stage], task, from.a + (count > 0 ? column_in_round<kColsA>(t) : 0), count, 0);
  } else {
    fetch_block<kRowsA, kColsA, kStrideA, bool(kPairsA)>(t, shared.a[stage], from.a, from.a_stride,
                                                         A_K_FIRST ? from.k : task.rows,
                                                         A_K_FIRST ? task.rows : from.k);
  }
  const int rows = B_K_FIRST ? from.k : task.cols;
  const int cols = B_K_FIRST ? task.cols : from.k;
  if (!from.quantized)
    return fetch_block<kRowsB, kColsB, kStrideB, bool(kPairsB)>(t, shared.b[stage], from.b, from.b_stride,
                                                                rows, cols);

  if (kMayBeWhole && step < task.whole_steps) {
    const StepCodes codes = load_step_codes(p, task, place_of_codes(t, p, task, step));
    const StepScales scales = step_scales(p, shared, codes);
    UNROLL for (int vec = 0; vec < kVecsB; ++vec)
        store_decoded(t, shared.b[stage], vec, decode_column(shared, codes, scales, vec));
    return;
  }
  NO_UNROLL for (int vec = 0; vec < kVecsB; ++vec) {
    const int col = column_of_vecs(t) + 8 * vec;
    Decoded values;
    UNROLL for (int r = 0; r < kVecRows; ++r) {
      const int row = row_of_vecs(t) + r;
      values.of_row[r] =
          decode_any_vec<WEIGHT_TYPE>(p.codes, shared.tables.entry, matrix_of(from), from.b_row + row,
                                      from.b_col + col, row < rows ? cols - col : 0);
    }
    store_decoded(t, shared.b[stage], vec, values);
  }
}

#endif
