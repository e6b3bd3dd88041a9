#pragma once

// The two products of attention.h on warpgroups. Four waves work on their 64 rows together, a step is 64
// rows, and the rows of a head lie in group memory as panels, one after the other.

#include "backend/gpu/kernels/attention_softmax.h"

#ifdef HAS_WARPGROUPS

enum { kHeadPanels = HEAD_SIZE / kPanelSide, kPanel = kPanelSide * kPanelSide };

// The last row stands in for any beyond it, which meet nothing.
FUNCTION void fetch_panels(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows) {
  UNROLL for (int round = 0; round < Rounds<kPanelSide, kPanelSide>::kCount; ++round) {
    const int row = row_in_round<kPanelSide>(t) + round * Rounds<kPanelSide, kPanelSide>::kDown;
    DEVICE const bf16* source = from + smaller(row, rows - 1) * stride + column_in_round<kPanelSide>(t);
    UNROLL for (int i = 0; i < kHeadPanels; ++i) copy_async(
        to + place_in_round<kPanelSide, kPanelSide>(t, round) + i * kPanel, source + i * kPanelSide, 8);
  }
}

// Starts scores += own streamed^T
FUNCTION void dot_panels(LOCAL Scores& scores, GROUP const bf16* own, GROUP const bf16* streamed) {
  pin(scores.tile);
  begin_products();
  UNROLL for (int i = 0; i < kHeadTiles; ++i)
      multiply_panels(scores.tile, own + i / 4 * kPanel, streamed + i / 4 * kPanel, i % 4 * 16);
  commit_products();
}

// sums += weights streamed
FUNCTION void add_weighted_panels(LOCAL Sums& sums, LOCAL const Scores& weights, GROUP const bf16* streamed,
                                  int lane) {
  TileA left[kStepTiles];
  UNROLL for (int j = 0; j < kStepTiles; ++j) left[j] = to_operand(weights.tile[j], lane);
  UNROLL for (int i = 0; i < OUT_TILES; i += 4) pin(sums.tile + i);
  begin_products();
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int i = 0; i < OUT_TILES; i += 4)
        multiply_by_panel(sums.tile + i, left[j], streamed + i / 4 * kPanel, 16 * j);
  }
  commit_products();
  wait_for_products<0>();
  UNROLL for (int i = 0; i < OUT_TILES; i += 4) pin(sums.tile + i);
}

#endif
