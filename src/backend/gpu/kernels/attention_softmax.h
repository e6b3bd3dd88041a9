#pragma once

// The online softmax of attention.h and cached_attention.h. A wave owns a tile of rows, which meet STEP
// streamed rows at a time, and sums OUT_TILES of a head's 16-column tiles.
//
// Constants, such as: HEAD_SIZE=100 STEP=32 OUT_TILES=4 SOFT_CAP=1

#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/blocks.h"

enum {
  kHeadTiles = (HEAD_SIZE + 15) / 16,
  kStepTiles = STEP / 16,
  kStride = Fetched<16 * kHeadTiles>::kStride,  // of heads in group memory
};

FUNCTION GROUP const bf16* head_tile(GROUP const bf16* block, int row_tile, int tile, int lane) {
  return tile_at(block, kStride, 16 * tile, lane) + 16 * row_tile * kStride;
}

// [owned rows, STEP streamed rows]
struct Scores {
  TileC tile[kStepTiles];
};

// [owned rows, the wave's part of the head]
struct Sums {
  TileC tile[OUT_TILES];
};

FUNCTION void clear(LOCAL Sums& sums) {
  UNROLL for (int i = 0; i < OUT_TILES; ++i) sums.tile[i] = zero_tile();
}

// A value for each of the lane's rows.
struct PerRow {
  float of[kLaneRows];
};

FUNCTION PerRow per_row(float value) {
  PerRow values;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) values.of[slot] = value;
  return values;
}

FUNCTION void scale_rows(LOCAL Sums& sums, PerRow factors) {
  UNROLL for (int i = 0; i < OUT_TILES; ++i) {
    UNROLL for (int e = 0; e < kTileValues; ++e) sums.tile[i].value[e] *= factors.of[slot_of(e)];
  }
}

// A dot product as a base-2 exponent.
FUNCTION float exponent_of(float dot, float scale, float soft_cap) {
  if (SOFT_CAP == 0) return dot * (scale * LOG2_E);
  return hyperbolic_tangent(dot * (scale / soft_cap)) * (soft_cap * LOG2_E);
}

// One step of the online softmax: exponents become weights relative to `highest`. That may lag a little
// behind the highest exponent so far, so that the sums seldom need a new scale. `total` is the lane's own
// share of each row's denominator.
FUNCTION void update_softmax(LOCAL Scores& scores, LOCAL PerRow& highest, LOCAL PerRow& total,
                             LOCAL Sums& sums) {
  const float kSlack = 6.0F;
  PerRow next = highest;
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      next.of[slot_of(e)] = maximum(next.of[slot_of(e)], scores.tile[j].value[e]);
    }
  }
  bool has_grown = false;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const float row_highest = row_maximum(next.of[slot]);
    const bool grows = row_highest > highest.of[slot] + kSlack;
    next.of[slot] = grows ? row_highest : highest.of[slot];
    has_grown = has_grown || grows;
  }
  if (has_grown) {
    PerRow shrink;
    UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
      shrink.of[slot] = power_of_two(highest.of[slot] - next.of[slot]);
      total.of[slot] *= shrink.of[slot];
    }
    scale_rows(sums, shrink);
    highest = next;
  }
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      scores.tile[j].value[e] = power_of_two(scores.tile[j].value[e] - highest.of[slot_of(e)]);
      total.of[slot_of(e)] += scores.tile[j].value[e];
    }
  }
}

// sums += weights streamed, from the head's `first_tile` on, for each of kRowTiles tiles of owned rows. With
// kRagged, the head may end before the sums do. With kPaired, the streamed rows are in pairs.
template <bool kRagged, int kRowTiles, bool kPaired = false>
FUNCTION void add_weighted_rows(LOCAL Sums* sums, LOCAL const Scores* weights, GROUP const bf16* streamed,
                                int first_tile, int lane) {
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    TileA left[kRowTiles];
    UNROLL for (int r = 0; r < kRowTiles; ++r) left[r] = to_operand(weights[r].tile[j], lane);
    UNROLL for (int i = 0; i < OUT_TILES; i += kTilesAtOnce) {
      if (kRagged && first_tile + i >= kHeadTiles) continue;
      RightTiles right;
      UNROLL for (int n = 0; n < kTilesAtOnce; ++n) {
        const bool exists = n == 0 || (i + n < OUT_TILES && (!kRagged || first_tile + i + n < kHeadTiles));
        const int tile = first_tile + i + (exists ? n : 0);
        right.tile[n] = kPaired ? load_b_paired(streamed + place_in_pairs(16 * kHeadTiles, 16 * j, 16 * tile),
                                                paired_stride(16 * kHeadTiles), lane)
                                : load_b_kn(head_tile(streamed, j, tile, lane), kStride, lane);
      }
      UNROLL for (int r = 0; r < kRowTiles; ++r)
          multiply_add_across(sums[r].tile + i, left[r], right, OUT_TILES - i);
    }
  }
}
