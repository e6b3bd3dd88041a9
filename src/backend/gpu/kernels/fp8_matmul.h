#pragma once

// ops::Fp8Matmul, on matmul.h's blocks. Two codes move as one bf16, and only the multiplication knows better.
// So its scalars count pairs of codes.
// Constants, such as: FP8=1

#include "backend/gpu/kernels/matmul.h"

#ifdef ON_GPU

FUNCTION void fp8_matmul(Thread t, MatmulParams p, GROUP Shared& shared, DEVICE const int* a,
                         DEVICE const float* a_scales, DEVICE const int* b, DEVICE const float* b_scales,
                         DEVICE bf16* out) {
  const Corner corner = corner_of_block(t, p);
  Task task;
  task.base =
      product_at(reinterpret_cast<DEVICE const bf16*>(a), p.a_stride, reinterpret_cast<DEVICE const bf16*>(b),
                 p.b_stride, p.k, false, corner.row, corner.col);
  task.extra = skip(task.base, p.k);
  task.rows = p.m - corner.row;
  task.cols = p.n - corner.col;
  Sums sums;
  run_task(t, p, shared, task, sums);

  const int row = corner.row + task.wave_row;
  const int col = corner.col + task.wave_col;
  UNROLL for (int i = 0; i < kTilesM; ++i) {
    UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
      const float scale = float(kFp8Factor) * a_scales[smaller(row + 16 * i + row_of(t.lane, slot), p.m - 1)];
      UNROLL for (int j = 0; j < kTilesN; ++j) {
        UNROLL for (int e = 0; e < kTileValues; ++e) {
          if (slot_of(e) == slot) sums.tile[i][j].value[e] *= scale;
        }
      }
    }
  }
  write_results(t, p, shared, sums, row, col, out, static_cast<DEVICE float*>(nullptr), b_scales);
}

#endif
