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

#include "backend/gpu/kernels/matmul_steps.h"

#ifdef ON_GPU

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
  Source a = source_of<kColsA, bool(kPairsA)>(t, ahead.a, ahead.a_stride, A_K_FIRST ? kRowsA : task.rows,
                                              A_K_FIRST ? task.rows : kColsA);
  Source b = source_of<kColsB, bool(kPairsB)>(t, ahead.b, ahead.b_stride, B_K_FIRST ? kRowsB : task.cols,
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
    if (VIA_REGISTERS && GATHERS_A == 0) load_share<bool(kPairsA)>(share_a, a);
    UNROLL for (int round = 0; round < RoundsA::kCount; ++round) {
      if (VIA_REGISTERS && GATHERS_A != 0 && round * RoundsA::kDown < a.reach)
        share_a.chunk[round] = load_chunk(gathered_chunk(task, a.first, round));
    }
    if (VIA_REGISTERS && dense) load_share<bool(kPairsB)>(share_b, b);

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
    if (VIA_REGISTERS) store_share<bool(kPairsA)>(t, shared.a[stage], share_a, thin ? a.reach : kRowsA);
    if (VIA_REGISTERS && dense)
      store_share<bool(kPairsB)>(t, shared.b[stage], share_b, thin ? b.reach : kRowsB);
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
