#pragma once

// ops::Matmul. A group computes a BLOCK_M x BLOCK_N block of the result with WAVES_M x WAVES_N waves, going
// through k in steps of BLOCK_K, of which STAGES are in group memory or on their way. A_K_FIRST and B_K_FIRST
// say that a factor is stored with k as its rows.

typedef MatmulParams Params;

enum {
  kTilesM = BLOCK_M / WAVES_M / 16,  // in each wave
  kTilesN = BLOCK_N / WAVES_N / 16,
  kRowsA = A_K_FIRST ? BLOCK_K : BLOCK_M,
  kColsA = A_K_FIRST ? BLOCK_M : BLOCK_K,
  kRowsB = B_K_FIRST ? BLOCK_K : BLOCK_N,
  kColsB = B_K_FIRST ? BLOCK_N : BLOCK_K,
  kStrideA = kColsA + kPad,
  kStrideB = kColsB + kPad,
  kSlices = BLOCK_K / 16,
  kResultStride = 16 * kTilesN + kPad,
  // Groups go through the result in bands of this many block rows, so that those running at the same time
  // want the same parts of both factors and find them in the cache.
  kBand = 16,
};

struct alignas(16) Shared {
  bf16 a[STAGES][kRowsA * kStrideA];
  bf16 b[STAGES][kRowsB * kStrideB];
};

static_assert(WAVES_M * WAVES_N == kWaves && STAGES >= 2, "the block shape does not add up");
static_assert(Rounds<kRowsA, kColsA>::kAreEven != 0 && Rounds<kRowsB, kColsB>::kAreEven != 0,
              "blocks are copied in parts");
static_assert(kWaves * 16 * kResultStride * sizeof(float) <= sizeof(Shared),
              "results pass through group memory");

// One product, with its pointers at the group's block.
struct Product {
  DEVICE const bf16* a;
  DEVICE const bf16* b;
  long a_stride, b_stride;
  int k;
};

FUNCTION Product product_at(DEVICE const bf16* a, long a_stride, DEVICE const bf16* b, long b_stride, int k,
                            int row, int col) {
  const Product product = {a + (A_K_FIRST ? row : row * a_stride), b + (B_K_FIRST ? col : col * b_stride),
                           a_stride, b_stride, k};
  return product;
}

FUNCTION Product from_step(Product product, int step) {
  const int k = step * BLOCK_K;
  product.a += A_K_FIRST ? k * product.a_stride : k;
  product.b += B_K_FIRST ? k * product.b_stride : k;
  product.k -= k;
  return product;
}

FUNCTION void fetch(Thread t, GROUP Shared& shared, int stage, Product from, int rows, int cols) {
  copy_block<kRowsA, kColsA, true>(t, shared.a[stage], from.a, from.a_stride, A_K_FIRST ? from.k : rows,
                                   A_K_FIRST ? rows : from.k);
  copy_block<kRowsB, kColsB, true>(t, shared.b[stage], from.b, from.b_stride, B_K_FIRST ? from.k : cols,
                                   B_K_FIRST ? cols : from.k);
}

// The steps of the extra product follow those of the main one.
FUNCTION void fetch_step(Thread t, GROUP Shared& shared, int stage, Product base, Product extra, int step,
                         int rows, int cols) {
  const int base_steps = ceil_div(base.k, BLOCK_K);
  if (step < base_steps) {
    fetch(t, shared, stage, from_step(base, step), rows, cols);
  } else {
    fetch(t, shared, stage, from_step(extra, step - base_steps), rows, cols);
  }
}

struct Sums {
  TileC tile[kTilesM][kTilesN];
};

// Sixteen values of k, from `k` in the stage, for the wave's part at (row, col) of the block.
FUNCTION void multiply_slice(Thread t, GROUP Shared& shared, int stage, int k, int row, int col,
                             LOCAL Sums& sums) {
  GROUP const bf16* a = shared.a[stage];
  GROUP const bf16* b = shared.b[stage];
  TileA left[kTilesM];
  UNROLL for (int i = 0; i < kTilesM; ++i) {
    left[i] = A_K_FIRST ? load_a_km(a + k * kStrideA + row + 16 * i, kStrideA, t.lane)
                        : load_a_mk(a + (row + 16 * i) * kStrideA + k, kStrideA, t.lane);
  }
  UNROLL for (int j = 0; j < kTilesN; ++j) {
    const TileB right = B_K_FIRST ? load_b_kn(b + k * kStrideB + col + 16 * j, kStrideB, t.lane)
                                  : load_b_nk(b + (col + 16 * j) * kStrideB + k, kStrideB, t.lane);
    UNROLL for (int i = 0; i < kTilesM; ++i) multiply_add(sums.tile[i][j], left[i], right);
  }
}

// Results go through group memory, 16 rows at a time, to leave in whole runs whatever the lane layout.
// (row, col) is the wave's place in the result.
template <typename Out>
FUNCTION void write_results(Thread t, Params p, GROUP Shared& shared, LOCAL const Sums& sums, int row,
                            int col, DEVICE Out* out, DEVICE float* partials) {
  GROUP float* staged = reinterpret_cast<GROUP float*>(&shared) + t.wave * 16 * kResultStride;
  UNROLL for (int i = 0; i < kTilesM; ++i) {
    barrier();
    UNROLL for (int j = 0; j < kTilesN; ++j) {
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        staged[row_of(t.lane, slot_of(e)) * kResultStride + 16 * j + column_of(t.lane, e)] =
            sums.tile[i][j].value[e];
      }
    }
    barrier();
    NO_UNROLL for (int run = t.lane; run < 32 * kTilesN; run += WAVE) {
      const int down = run / (2 * kTilesN);
      const int across = run % (2 * kTilesN) * 8;
      const long r = row + 16 * i + down;
      const int c = col + across;
      if (r >= p.m || c >= p.n) continue;
      GROUP const float* at = staged + down * kResultStride + across;
      const Run values = to_run(load_chunk(at), load_chunk(at + 4));
      if (p.splits > 1) {
        store_run(partials + (t.group_y * long(p.m) + r) * p.partial_stride + c, values, p.n - c);
      } else {
        store_scaled_run(out + r * p.out_stride + c, values, p.n - c, p.scale, p.accumulate);
      }
    }
  }
}

// group_x is the block and group_y the part of k. With several parts, each goes unscaled to `partials`.
template <typename Out>
FUNCTION void matmul(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* a, DEVICE const bf16* b,
                     DEVICE const bf16* extra_a, DEVICE const bf16* extra_b, DEVICE Out* out,
                     DEVICE float* partials) {
  const int in_band = kBand * ceil_div(p.n, BLOCK_N);
  const int band_start = t.group_x / in_band * kBand;
  const int band_height = smaller(kBand, ceil_div(p.m, BLOCK_M) - band_start);
  const int row = (band_start + t.group_x % in_band % band_height) * BLOCK_M;
  const int col = t.group_x % in_band / band_height * BLOCK_N;
  const int wave_row = t.wave / WAVES_N * 16 * kTilesM;
  const int wave_col = t.wave % WAVES_N * 16 * kTilesN;

  const Product base = product_at(a, p.a_stride, b, p.b_stride, p.k, row, col);
  const Product extra = product_at(extra_a, p.extra_a_stride, extra_b, p.extra_b_stride, p.extra_k, row, col);
  const int steps = ceil_div(p.k, BLOCK_K) + ceil_div(p.extra_k, BLOCK_K);
  const int first = t.group_y * ceil_div(steps, p.splits);
  const int last = smaller(steps, first + ceil_div(steps, p.splits));

  Sums sums;
  UNROLL for (int i = 0; i < kTilesM; ++i) {
    UNROLL for (int j = 0; j < kTilesN; ++j) sums.tile[i][j] = zero_tile();
  }

  NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) {
    if (first + stage < last) fetch_step(t, shared, stage, base, extra, first + stage, p.m - row, p.n - col);
    commit_copies();
  }
  // Step first + i is in stage i % STAGES. After each barrier, a step has arrived and every wave is done with
  // the one before, whose stage takes the step STAGES - 1 ahead. While that is a whole block of the main
  // product, its copies need no bounds, and are spread among the multiplications, which hide them.
  const bool whole = row + BLOCK_M <= p.m && col + BLOCK_N <= p.n;
  const int steady_steps = whole ? larger(0, smaller(last, p.k / BLOCK_K) - first - (STAGES - 1)) : 0;
  NO_UNROLL for (int i = 0; i < steady_steps; ++i) {
    wait_for_copies<STAGES - 2>();
    barrier();
    const Product ahead = from_step(base, first + i + STAGES - 1);
    const int free_stage = (i + STAGES - 1) % STAGES;
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      multiply_slice(t, shared, i % STAGES, 16 * slice, wave_row, wave_col, sums);
      copy_part<kRowsA, kColsA, kSlices>(t, shared.a[free_stage], ahead.a, ahead.a_stride, slice);
      copy_part<kRowsB, kColsB, kSlices>(t, shared.b[free_stage], ahead.b, ahead.b_stride, slice);
    }
    commit_copies();
  }
  NO_UNROLL for (int i = steady_steps; first + i < last; ++i) {
    wait_for_copies<STAGES - 2>();
    barrier();
    const int ahead = i + STAGES - 1;
    if (first + ahead < last)
      fetch_step(t, shared, ahead % STAGES, base, extra, first + ahead, p.m - row, p.n - col);
    commit_copies();
    NO_UNROLL for (int k = 0; k < BLOCK_K; k += 16)
        multiply_slice(t, shared, i % STAGES, k, wave_row, wave_col, sums);
  }
  write_results(t, p, shared, sums, row + wave_row, col + wave_col, out, partials);
}
