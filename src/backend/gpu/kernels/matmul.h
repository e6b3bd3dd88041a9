#pragma once

// ops::Matmul. A group computes a BLOCK_M x BLOCK_N block of the result with WAVES_M x WAVES_N waves, going
// through k in steps of BLOCK_K, of which STAGES are in group memory or on their way. They come by copy_async
// or, with VIA_REGISTERS, wait in registers while the step before is multiplied. A_K_FIRST and B_K_FIRST say
// that a factor is stored with k as its rows. Unless WEIGHT_TYPE is kDense, b is decoded on its way in.
//
// With GATHERS_A, which expert_matmul.h sets, each row of `a` has a place of its own. fp8_matmul.h sets FP8.
//
// Every shape of a chip adds the same slices of TILE_DEPTH values of k in the same order, and so gives the
// same bits.
//
// Constants, such as: BLOCK_M=64 BLOCK_N=128 BLOCK_K=32 WAVES_M=1 WAVES_N=4 STAGES=2 WEIGHT_TYPE=101
// Constants, such as: VIA_REGISTERS=1 A_K_FIRST=0 B_K_FIRST=1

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
    fetch_block<kRowsA, kColsA, kStrideA, kPairsA != 0>(t, shared.a[stage], from.a, from.a_stride,
                                                        A_K_FIRST ? from.k : task.rows,
                                                        A_K_FIRST ? task.rows : from.k);
  }
  const int rows = B_K_FIRST ? from.k : task.cols;
  const int cols = B_K_FIRST ? task.cols : from.k;
  if (!from.quantized)
    return fetch_block < kRowsB, kColsB, kStrideB,
           kPairsB != 0 > (t, shared.b[stage], from.b, from.b_stride, rows, cols);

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

struct Sums {
  TileC tile[kTilesM][kTilesN];
};

// The tile at `k` and at the wave's `offset`-th row or column. Constants are added last, where they are free.
template <bool kKFirst>
FUNCTION GROUP const bf16* factor_tile(Thread t, GROUP const bf16* block, int stride, int of_wave, int offset,
                                       int k) {
  if (kKFirst) return tile_at(block, stride, of_wave + offset, t.lane) + k * stride;
  return tile_at(block + of_wave * stride, stride, k, t.lane) + offset * stride;
}

FUNCTION TileA load_left(Thread t, GROUP Shared& shared, LOCAL const Task& task, int stage, int k, int i) {
  if (kPairsA != 0) {
    return load_a_paired(shared.a[stage] + place_in_pairs(kColsA, k, task.wave_row + 16 * i),
                         paired_stride(kColsA), t.lane);
  }
  GROUP const bf16* a =
      factor_tile < A_K_FIRST != 0 > (t, shared.a[stage], kStrideA, task.wave_row, 16 * i, k);
  return A_K_FIRST ? load_a_km(a, kStrideA, t.lane) : load_a_mk(a, kStrideA, t.lane);
}

FUNCTION TileB load_right(Thread t, GROUP Shared& shared, LOCAL const Task& task, int stage, int k, int j) {
  if (kPairsB != 0) {
    return load_b_paired(shared.b[stage] + place_in_pairs(kColsB, k, task.wave_col + 16 * j),
                         paired_stride(kColsB), t.lane);
  }
  GROUP const bf16* b =
      factor_tile < B_K_FIRST != 0 > (t, shared.b[stage], kStrideB, task.wave_col, 16 * j, k);
  return B_K_FIRST ? load_b_kn(b, kStrideB, t.lane) : load_b_nk(b, kStrideB, t.lane);
}

FUNCTION void multiply_tiles(LOCAL TileC& sum, LOCAL const TileA& left, LOCAL const TileB& right) {
#if FP8
  multiply_add_fp8(sum, left, right);
#else
  multiply_add(sum, left, right);
#endif
}

// A slice that is loaded while the one before is multiplied, so that there is work right after a barrier.
struct Slice {
  TileA left[kTilesM];
  TileB right[kTilesN];
};

FUNCTION Slice load_slice(Thread t, GROUP Shared& shared, LOCAL const Task& task, int stage, int k) {
  Slice slice;
  UNROLL for (int i = 0; i < kTilesM; ++i) slice.left[i] = load_left(t, shared, task, stage, k, i);
  UNROLL for (int j = 0; j < kTilesN; ++j) slice.right[j] = load_right(t, shared, task, stage, k, j);
  return slice;
}

FUNCTION void multiply_loaded(LOCAL const Slice& slice, LOCAL Sums& sums) {
  UNROLL for (int j = 0; j < kTilesN; ++j) {
    UNROLL for (int i = 0; i < kTilesM; ++i) multiply_tiles(sums.tile[i][j], slice.left[i], slice.right[j]);
  }
}

// A slice of k, from `k` in the stage. The shapes for thin products have waves that span the block's
// height or width, and they pass over the tiles beyond the result.
FUNCTION void multiply_slice(Thread t, GROUP Shared& shared, LOCAL const Task& task, int stage, int k,
                             LOCAL Sums& sums) {
  if (SKIPS_TILES != 0 && GATHERS_A != 0 && task.wave_row >= task.rows)
    return;  // an expert's last block is half empty on average
#ifdef HAS_TALL_TILES
  if (FP8 == 0 && WAVES_M > 1 && WAVES_N > 1) {
    const Slice slice = load_slice(t, shared, task, stage, k);
    UNROLL for (int j = 0; j < kTilesN; ++j)
        multiply_add_tall<kTilesM>(&sums.tile[0][j], kTilesN, slice.left, slice.right[j]);
    return;
  }
#endif
  TileA left[kTilesM];
  UNROLL for (int j = 0; j < kTilesN; j += kTilesAtOnce) {
    if (SKIPS_TILES != 0 && WAVES_N == 1 && j > 0 && 16 * j >= task.cols) continue;
    RightTiles right;
    UNROLL for (int n = 0; n < kTilesAtOnce; ++n) right.tile[n] =
        load_right(t, shared, task, stage, k, smaller(j + n, kTilesN - 1));
    UNROLL for (int i = 0; i < kTilesM; ++i) {
      if (SKIPS_TILES != 0 && WAVES_M == 1 && i > 0 && 16 * i >= task.rows) continue;
      if (j == 0) left[i] = load_left(t, shared, task, stage, k, i);
      if (FP8 != 0) multiply_tiles(sums.tile[i][j], left[i], right.tile[0]);
      if (FP8 == 0) multiply_add_across(sums.tile[i] + j, left[i], right, kTilesN - j);
    }
  }
}

// Step i is in stage i % STAGES. After this, it has arrived and every wave is done with the step before.
FUNCTION void await_step() {
  wait_for_copies<kAhead - 1>();
  barrier();
}

// The first `count` steps, in which the step to be fetched is a whole one. Its copies and its decoding are
// spread among the multiplications, which hide them, and its codes were loaded a step earlier still. What
// lies beyond the result's edge is left as it is, since it reaches only sums that are dropped. kInside
// promises that nothing does.
template <bool kInside>
FUNCTION void multiply_steadily(Thread t, Params p, GROUP Shared& shared, LOCAL const Task& task, int count,
                                LOCAL Sums& sums) {
  const Product ahead = skip(task.base, kAhead * BLOCK_K);
  Source a = source_of < kColsA, kPairsA != 0 > (t, ahead.a, ahead.a_stride, A_K_FIRST ? kRowsA : task.rows,
                                                 A_K_FIRST ? task.rows : kColsA);
  Source b = source_of < kColsB, kPairsB != 0 > (t, ahead.b, ahead.b_stride, B_K_FIRST ? kRowsB : task.cols,
                                                 B_K_FIRST ? task.cols : kColsB);
  if (kInside) a.reach = kRowsA;
  if (kInside) b.reach = kRowsB;
  const bool dense = WEIGHT_TYPE == kDense;
  const bool thin =
      WAVES_M == 1 || WAVES_N == 1;  // in other shapes, skipping stores costs more than it saves
  BlockShare<kRowsA, kColsA> share_a = {};
  BlockShare<kRowsB, kColsB> share_b = {};
  Decoded decoded[kVecsB] = {};
  StepCodes next = {};
  CodePlace place = place_of_codes(t, p, task, kAhead);
  const CodePlace advance = code_place(p.codes, B_K_FIRST ? BLOCK_K : 0, B_K_FIRST ? 0 : BLOCK_K);
  if (!dense) next = load_step_codes(p, task, place);
  Slice loaded = {};
  int current = 0;
  int stage = STAGES - 1;  // that is being filled
  NO_UNROLL for (int i = 0; i < count; ++i) {
    const StepCodes codes = next;
    place.vec += advance.vec;
    place.row += advance.row;
    await_step();
    const StepScales scales = step_scales(p, shared, codes);
    if (!dense && i + 1 < count) next = load_step_codes(p, task, place);
    if (VIA_REGISTERS && GATHERS_A == 0) load_share<kPairsA != 0>(share_a, a);
    UNROLL for (int round = 0; round < RoundsA::kCount; ++round) {
      if (VIA_REGISTERS && GATHERS_A != 0 && round * RoundsA::kDown < a.reach)
        share_a.chunk[round] = load_chunk(gathered_chunk(task, a.first, round));
    }
    if (VIA_REGISTERS && dense) load_share<kPairsB != 0>(share_b, b);

    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      if (kLoadsAhead != 0) {
        const Slice last = loaded;
        loaded = load_slice(t, shared, task, current, TILE_DEPTH * slice);
        multiply_loaded(last, sums);
      } else {
        multiply_slice(t, shared, task, current, TILE_DEPTH * slice, sums);
      }
      if (!VIA_REGISTERS && GATHERS_A != 0) gather_part<kSlices>(t, shared.a[stage], task, a.first, 8, slice);
      if (!VIA_REGISTERS && GATHERS_A == 0)
        copy_part<kRowsA, kColsA, kSlices, kStrideA>(t, shared.a[stage], a, slice);
      if (!VIA_REGISTERS && dense) copy_part<kRowsB, kColsB, kSlices, kStrideB>(t, shared.b[stage], b, slice);
      UNROLL for (int vec = 0; vec < kVecsB; ++vec) {
        if (dense || vec % kSlices != slice) continue;
        decoded[vec] = decode_column(shared, codes, scales, vec);
        if (STAGES > 1) store_decoded(t, shared.b[stage], vec, decoded[vec]);
      }
    }

    if (STAGES == 1) barrier();
    if (VIA_REGISTERS) store_share<kPairsA != 0>(t, shared.a[stage], share_a, thin ? a.reach : kRowsA);
    if (VIA_REGISTERS && dense)
      store_share<kPairsB != 0>(t, shared.b[stage], share_b, thin ? b.reach : kRowsB);
    UNROLL for (int vec = 0; vec < kVecsB; ++vec) {
      if (STAGES == 1 && !dense) store_decoded(t, shared.b[0], vec, decoded[vec]);
    }
    commit_copies();
    a.first += A_K_FIRST ? Rounds<kRowsA, kColsA>::kCount * a.between : BLOCK_K * 2L;
    b.first += B_K_FIRST ? Rounds<kRowsB, kColsB>::kCount * b.between : BLOCK_K * 2L;
    stage = current;
    current = current + 1 < STAGES ? current + 1 : 0;
  }
  if (kLoadsAhead != 0) multiply_loaded(loaded, sums);
}

FUNCTION void multiply(Thread t, Params p, GROUP Shared& shared, LOCAL const Task& task, LOCAL Sums& sums) {
  UNROLL for (int i = 0; i < kTilesM; ++i) {
    UNROLL for (int j = 0; j < kTilesN; ++j) sums.tile[i][j] = zero_tile();
  }
  NO_UNROLL for (int step = 0; step < kAhead; ++step) {
    fetch_step<true>(t, p, shared, task, step);
    commit_copies();
  }
  const int steady_steps = larger(0, task.whole_steps - kAhead);
  const bool is_inside = kLoadsAhead != 0 && task.rows >= BLOCK_M && task.cols >= BLOCK_N;
  if (steady_steps > 0 && is_inside) multiply_steadily<true>(t, p, shared, task, steady_steps, sums);
  if (steady_steps > 0 && !is_inside) multiply_steadily<false>(t, p, shared, task, steady_steps, sums);
  NO_UNROLL for (int i = steady_steps; i < task.steps; ++i) {
    await_step();
    if (STAGES > 1) fetch_step<false>(t, p, shared, task, i + kAhead);
    if (STAGES > 1) commit_copies();
    NO_UNROLL for (int k = 0; k < depth_of_step(task, i); k += TILE_DEPTH) {
      multiply_slice(t, shared, task, i % STAGES, k, sums);
    }
    if (STAGES > 1) continue;
    barrier();
    fetch_step<false>(t, p, shared, task, i + 1);
    commit_copies();
  }
}

// Results go through group memory, 16 rows and as many tiles as fit at a time, to leave in whole vectors
// whatever the lane layout.
enum {
  kRoomForTiles = (int(sizeof(Shared)) / (4 * 16 * kWaves) - 4) / 16,  // of f32
  kResultTiles = int(kRoomForTiles) >= int(kTilesN) ? int(kTilesN) : 1,
  kResultStride = 16 * kResultTiles + 4,
};
static_assert(kRoomForTiles > 0, "results pass through group memory");

// (row, col) is the wave's place in the result. Only FP8 has `column_scales`.
template <typename Out>
FUNCTION void write_results(Thread t, Params p, GROUP Shared& shared, LOCAL const Sums& sums, int row,
                            int col, DEVICE Out* out, DEVICE float* partials,
                            DEVICE const float* column_scales = nullptr) {
  GROUP float* staged = reinterpret_cast<GROUP float*>(&shared) + t.wave * 16 * kResultStride;
  UNROLL for (int first = 0; first < kTilesM * kTilesN; first += kResultTiles) {
    barrier();
    UNROLL for (int j = 0; j < kResultTiles; ++j) {
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        staged[row_of(t.lane, slot_of(e)) * kResultStride + 16 * j + column_of(t.lane, e)] =
            sums.tile[first / kTilesN][first % kTilesN + j].value[e];
      }
    }
    barrier();
    NO_UNROLL for (int vec = t.lane; vec < 32 * kResultTiles; vec += WAVE) {
      const int down = vec / (2 * kResultTiles);
      const int across = vec % (2 * kResultTiles) * 8;
      const long r = row + first / kTilesN * 16 + down;
      const int c = col + first % kTilesN * 16 + across;
      if (r >= p.m || c >= p.n) continue;
      GROUP const float* at = staged + down * kResultStride + across;
      Vec8 values = to_vec(load_chunk(at), load_chunk(at + 4));
      if (FP8 != 0) values = multiply_vecs(values, load_vec(column_scales + c, 8));
      if (p.splits > 1) {
        store_vec(partials + (t.group_y * long(p.m) + r) * p.partial_stride + c, values, p.n - c);
      } else {
        store_scaled_vec(out + r * p.out_stride + c, values, p.n - c, p.scale, p.accumulate);
      }
    }
  }
}

FUNCTION bool has_whole_vecs(Params p, int rows, int cols) {
  if (A_K_FIRST && rows < BLOCK_M && rows % 8 != 0) return false;
  if (WEIGHT_TYPE != kDense && p.codes.row_length % (8 * kVecsB) != 0) return false;
  return WEIGHT_TYPE != kDense || !B_K_FIRST || cols >= BLOCK_N || cols % 8 == 0;
}

// Computes the sums of a task that has its products, rows and columns.
FUNCTION void run_task(Thread t, Params p, GROUP Shared& shared, LOCAL Task& task, LOCAL Sums& sums) {
  task.wave_row = t.wave / WAVES_N * 16 * kTilesM;
  task.wave_col = t.wave % WAVES_N * 16 * kTilesN;
  task.base_steps = ceil_div(task.base.k, BLOCK_K);
  task.steps = task.base_steps + ceil_div(task.extra.k, BLOCK_K);
  task.whole_steps = has_whole_vecs(p, task.rows, task.cols) ? task.base.k / BLOCK_K : 0;
  load_tables(t, p.codes, matrix_of(task.base), shared.tables);
  multiply(t, p, shared, task, sums);
}

struct Corner {
  int row, col;
};

FUNCTION Corner corner_of_block(Thread t, Params p) {
  const int in_band = kBand * ceil_div(p.n, BLOCK_N);
  const int band_start = t.group_x / in_band * kBand;
  const int band_height = smaller(kBand, ceil_div(p.m, BLOCK_M) - band_start);
  return {(band_start + t.group_x % in_band % band_height) * BLOCK_M,
          t.group_x % in_band / band_height * BLOCK_N};
}

// group_x is the block and group_y the part of k, the last of which has the extra product. With several
// parts, each goes unscaled to `partials`.
template <typename Weight, typename Out>
FUNCTION void matmul(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* a, DEVICE const Weight* b,
                     DEVICE const bf16* extra_a, DEVICE const bf16* extra_b, DEVICE Out* out,
                     DEVICE float* partials) {
  static_assert((sizeof(Weight) == 2) == (WEIGHT_TYPE == kDense), "quantised matrices come as bytes");
  const int row = corner_of_block(t, p).row;
  const int col = corner_of_block(t, p).col;
  const int start = t.group_y * p.part_k;

  Task task;
  task.base = skip(product_at(a, p.a_stride, reinterpret_cast<DEVICE const bf16*>(b), p.b_stride,
                              smaller(p.k, start + p.part_k), WEIGHT_TYPE != kDense, row, col),
                   start);
  task.extra = product_at(extra_a, p.extra_a_stride, extra_b, p.extra_b_stride,
                          t.group_y == p.splits - 1 ? p.extra_k : 0, false, row, col);
  task.rows = p.m - row;
  task.cols = p.n - col;
  Sums sums;
  run_task(t, p, shared, task, sums);
  write_results(t, p, shared, sums, row + task.wave_row, col + task.wave_col, out, partials);
}

#endif
