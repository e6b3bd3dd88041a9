#pragma once

// ops::ExpertLoraGradient.
// Constants, such as: LORA_STAGES=2

// A group takes a strip of the wide matrix's columns (group_x) in all the rows of one expert (group_y), and
// 16 of the thin one's (group_z). So no two groups add to the same gradient.
enum { kLoraStrip = 64, kLoraGradientWaves = 4 };

struct ExpertLoraParams {
  long wide_stride, thin_stride;
  long expert_step, rank_step, column_step;  // in the gradient
  int width, rank;
  int has_tokens, unused;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/blocks.h"

enum {
  kStepRows = 64,
  kStripTiles = kLoraStrip / 16 / kLoraGradientWaves,
  kWideStride = Fetched<kLoraStrip>::kStride
};

typedef Rounds<kStepRows, kLoraStrip> WideRounds;

// A popular expert has most of the tokens, so several steps are on their way.
struct alignas(16) GradientSteps {
  bf16 wide[LORA_STAGES][kStepRows * kWideStride];
  bf16 thin[LORA_STAGES][kStepRows * (16 + kPad)];
};

struct WideRows {
  int of_round[WideRounds::kCount];
};

FUNCTION WideRows wide_rows(Thread t, ExpertLoraParams p, DEVICE const int* tokens, int first, int end) {
  WideRows rows;
  UNROLL for (int round = 0; round < WideRounds::kCount; ++round) {
    const int route = smaller(first + row_in_round<kLoraStrip>(t) + round * WideRounds::kDown, end - 1);
    rows.of_round[round] = p.has_tokens != 0 ? tokens[route] : route;
  }
  return rows;
}

// Zeros arrive beyond the rows and the width.
FUNCTION void fetch_wide_rows(Thread t, ExpertLoraParams p, GROUP bf16* to, DEVICE const bf16* wide,
                              WideRows sources, int rows) {
  const int col = t.group_x * kLoraStrip + column_in_round<kLoraStrip>(t);
  UNROLL for (int round = 0; round < WideRounds::kCount; ++round) {
    const int row = row_in_round<kLoraStrip>(t) + round * WideRounds::kDown;
    const int count = row < rows ? larger(0, smaller(8, p.width - col)) : 0;
    copy_async(to + place_in_round<kLoraStrip, kWideStride>(t, round),
               wide + (count > 0 ? sources.of_round[round] * p.wide_stride + col : 0), count);
  }
}

FUNCTION void expert_lora_gradient(Thread t, ExpertLoraParams p, GROUP GradientSteps& steps,
                                   DEVICE const bf16* wide, DEVICE const bf16* thin, DEVICE const int* starts,
                                   DEVICE const int* tokens, DEVICE float* grad) {
  const int start = starts[t.group_y];
  const int end = starts[t.group_y + 1];
  if (start == end) return;
  const int first_rank = 16 * t.group_z;
  const int wave_col = 16 * kStripTiles * t.wave;
  TileC sums[kStripTiles];
  UNROLL for (int j = 0; j < kStripTiles; ++j) sums[j] = zero_tile();
  WideRows next = wide_rows(t, p, tokens, start, end);
  NO_UNROLL for (int step = 1 - LORA_STAGES; start + step * kStepRows < end; ++step) {
    const int ahead = step + LORA_STAGES - 1;
    const int first = start + ahead * kStepRows;
    const WideRows sources = next;
    next = wide_rows(t, p, tokens, first + kStepRows, end);
    wait_for_copies<LORA_STAGES - 2>();
    barrier();
    if (first < end) {
      fetch_wide_rows(t, p, steps.wide[ahead % LORA_STAGES], wide, sources, end - first);
      copy_block<kStepRows, 16, true>(t, steps.thin[ahead % LORA_STAGES],
                                      thin + first * p.thin_stride + first_rank, p.thin_stride, end - first,
                                      p.rank - first_rank);
    }
    commit_copies();
    if (step < 0) continue;
    UNROLL for (int k = 0; k < kStepRows; k += 16) {
      const TileA left = load_a_km(steps.thin[step % LORA_STAGES] + k * (16 + kPad), 16 + kPad, t.lane);
      GROUP const bf16* right = steps.wide[step % LORA_STAGES] + k * kWideStride;
      UNROLL for (int j = 0; j < kStripTiles; ++j) {
        multiply_add(sums[j], left,
                     load_b_kn(tile_at(right, kWideStride, wave_col + 16 * j, t.lane), kWideStride, t.lane));
      }
    }
  }

  // All loads come before the first store, which might otherwise be taken to change what they read.
  grad += t.group_y * p.expert_step;
  UNROLL for (int storing = 0; storing < 2; ++storing) {
    UNROLL for (int j = 0; j < kStripTiles; ++j) {
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        const int rank = first_rank + row_of(t.lane, slot_of(e));
        const int col = t.group_x * kLoraStrip + wave_col + 16 * j + column_of(t.lane, e);
        if (rank >= p.rank || col >= p.width) continue;
        DEVICE float* at = grad + rank * p.rank_step + col * p.column_step;
        if (storing == 0) sums[j].value[e] += *at;
        if (storing == 1) *at = sums[j].value[e];
      }
    }
  }
}

#endif
