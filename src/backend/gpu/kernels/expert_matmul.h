#pragma once

// ops::ExpertMatmul, on matmul.h's blocks. The counts of rows are known only here, so the grid has a row of
// blocks for each that can be needed: expert e's start at number starts[e] / BLOCK_M + e, which leaves it
// enough before the next expert's. Groups with no rows exit at once. Neighbouring groups share an expert,
// whose weights the cache then has.
//
// Constants, such as: GATHERS_A=1

#include "backend/gpu/kernels/matmul.h"

struct ExpertMatmulParams {
  MatmulParams each;
  long bias_stride;
  int experts;
  int b_rows, extra_b_rows;  // of each expert
  int extra_offset;
  int has_tokens, has_bias;
};

#ifdef ON_GPU

struct ExpertBlock {
  int expert, first_row, end_row;
};

// Every thread looks at other experts, and so a search takes one load's time.
FUNCTION ExpertBlock find_block(Thread t, GROUP Shared& shared, DEVICE const int* starts, int experts,
                                int number) {
  GROUP int* found = reinterpret_cast<GROUP int*>(&shared);
  NO_UNROLL for (int expert = t.index; expert < experts; expert += THREADS) {
    const int start = starts[expert];
    const int end = starts[expert + 1];
    const int first = start / BLOCK_M + expert;
    if (number < first || number > end / BLOCK_M + expert) continue;
    found[0] = expert;
    found[1] = start + (number - first) * BLOCK_M;
    found[2] = end;
  }
  barrier();
  const ExpertBlock block = {found[0], found[1], found[2]};
  barrier();
  return block;
}

// The product that has an expert's matrix, which starts at this row, for its b.
FUNCTION Product from_row(Product product, int row) {
  if (!product.quantized) product.b += row * product.b_stride;
  product.b_row += row;
  return product;
}

FUNCTION void add_bias(Thread t, DEVICE const float* bias, int cols, LOCAL Sums& sums) {
  UNROLL for (int j = 0; j < kTilesN; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      const int col = 16 * j + column_of(t.lane, e);
      const float value = col < cols ? bias[col] : 0.0F;
      UNROLL for (int i = 0; i < kTilesM; ++i) sums.tile[i][j].value[e] += value;
    }
  }
}

template <typename Weight>
FUNCTION void expert_matmul(Thread t, ExpertMatmulParams all, GROUP Shared& shared, DEVICE const bf16* a,
                            DEVICE const Weight* b, DEVICE const bf16* extra_a, DEVICE const bf16* extra_b,
                            DEVICE const float* bias, DEVICE const int* starts, DEVICE const int* tokens,
                            DEVICE bf16* out) {
  Params p = all.each;
  const int across = ceil_div(p.n, BLOCK_N);
  const ExpertBlock block = find_block(t, shared, starts, all.experts, t.group_x / across);
  if (block.first_row >= block.end_row) return;
  const int row = block.first_row;
  const int col = t.group_x % across * BLOCK_N;
  p.m = block.end_row;
  p.splits = 1;

  Task task;
  task.base = from_row(product_at(a, 0, reinterpret_cast<DEVICE const bf16*>(b), p.b_stride, p.k,
                                  WEIGHT_TYPE != kDense, 0, col),
                       block.expert * all.b_rows);
  task.extra =
      from_row(product_at(extra_a, p.extra_a_stride, extra_b, p.extra_b_stride, p.extra_k, false, row, col),
               block.expert * all.extra_b_rows + all.extra_offset);
  task.rows = p.m - row;
  task.cols = p.n - col;
  UNROLL for (int round = 0; round < RoundsA::kCount; ++round) {
    const int route = smaller(row + row_in_round<kColsA>(t) + round * RoundsA::kDown, p.m - 1);
    task.a_rows[round] = unsigned((all.has_tokens != 0 ? tokens[route] : route) * (p.a_stride / 8));
  }
  Sums sums;
  run_task(t, p, shared, task, sums);
  if (all.has_bias != 0)
    add_bias(t, bias + block.expert * all.bias_stride + col + task.wave_col, task.cols - task.wave_col, sums);
  write_results(t, p, shared, sums, row + task.wave_row, col + task.wave_col, out,
                static_cast<DEVICE float*>(nullptr));
}

#endif
