#pragma once

// ops::Project on a matrix unit, whose factors never leave the registers. A step is 16 rows by a slab of
// columns. The lanes that share a row of a tile each decode 32 of its values. The order of k within a product
// is free, so they go into the tiles as they come, and x is loaded to match. The waves take turns at the
// slabs.

#include "backend/gpu/kernels/blocks.h"
#include "backend/gpu/kernels/project.h"

enum {
  kRowSharers = WAVE * kLaneRows / 16,
  kSlab = 32 * kRowSharers,
  kRowValues = 16 / kRowSharers,  // that a lane has of one row of a tile
};

FUNCTION int sharer_of(int lane) { return column_of(lane, 0) / (kLaneRows == 1 ? kRowValues : 2); }

template <int kType>
struct StepFactors {
  Codes<kType, 4> of_slot[kLaneRows];
  Chunk x[4];  // zero beyond the width
};

struct Step {
  int slab, row;
};

template <int kType>
FUNCTION void load_step(Thread t, Params p, LOCAL const Work& work, Step at,
                        LOCAL const StepFactors<kType>& last, LOCAL StepFactors<kType>& next) {
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) next.of_slot[slot] =
      load_vecs<kType, kRowSharers>(p, work, sharer_of(t.lane), at.slab, at.row + row_of(t.lane, slot));
  DEVICE const bf16* row = work.x + smaller(thin_column_of(t.lane), work.task.tokens - 1) * p.x_stride;
  UNROLL for (int vec = 0; vec < 4; ++vec) {
    const int col = column_of_vec<kType, kRowSharers>(sharer_of(t.lane), at.slab, vec);
    next.x[vec] = at.row > 0 ? last.x[vec] : empty_chunk();
    if (at.row == 0 && col < p.width) next.x[vec] = load_chunk(row + col);
  }
}

// Two values from `first` on, as bf16. The format's bias goes into the minimum, which saves a subtraction.
template <int kType>
FUNCTION unsigned decode_pair(GROUP const float* tables, LOCAL const Codes<kType, 4>& codes, int first,
                              Scale scale) {
  LOCAL const unsigned* words = codes.word;
  if (kType == kDense) return words[first / 2];
  const float minimum = float(Format<kType>::kBias) * scale.factor + scale.minimum;
  float values[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    values[i] = code_of(tables, codes, first / 8, first % 8 + i) * scale.factor;
    if (Format<kType>::kBias != 0 || Format<kType>::kHasMinimum != 0) values[i] -= minimum;
  }
  return pack_factors(values[0], values[1]);
}

template <int kType>
FUNCTION TileC multiply_step(Thread t, CodesParams p, GROUP const float* tables,
                             LOCAL const StepFactors<kType>& factors) {
  enum { kPairs = kRowValues / 2 };
  Scales<4> scales[kLaneRows];
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) scales[slot] =
      scales_of(p, tables, factors.of_slot[slot]);
  TileC sums = zero_tile();
  UNROLL for (int first = 0; first < 32; first += kRowValues) {
    unsigned weights[kPairs * kLaneRows];
    unsigned inputs[kPairs];
    UNROLL for (int i = 0; i < kPairs; ++i) {
      inputs[i] = factors.x[first / 8].word[first % 8 / 2 + i];
      UNROLL for (int slot = 0; slot < kLaneRows; ++slot) weights[i * kLaneRows + slot] =
          decode_pair(tables, factors.of_slot[slot], first + 2 * i, scales[slot].of_pair[first / 16]);
    }
    const TileA left = pairs_as_a(weights, t.lane);
    const TileB right = pairs_as_thin_b(inputs, t.lane);
    multiply_add(sums, left, right);
  }
  return sums;
}

// Multiplies `factors`, which are those of the step `at`, and moves on to the next.
template <int kType>
FUNCTION void take_step(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work, LOCAL Step& at,
                        LOCAL const StepFactors<kType>& factors, LOCAL StepFactors<kType>& next) {
  GROUP float* to = shared.sums[t.wave] + at.row * TOKENS;
  at.row = at.row + 16 < work.task.rows ? at.row + 16 : 0;
  at.slab += at.row == 0 ? work.task.waves : 0;
  if (at.slab * kSlab < p.width + zero_after(p, factors.of_slot[0])) load_step(t, p, work, at, factors, next);
  const TileC sums = multiply_step(t, work.part.codes, shared.tables, factors);
  UNROLL for (int e = 0; e < kTileValues; ++e) {
    if (column_of(t.lane, e) < TOKENS)
      to[row_of(t.lane, slot_of(e)) * TOKENS + column_of(t.lane, e)] += sums.value[e];
  }
}

// Two sets of factors take turns, as in project_lanes.h.
template <int kType>
FUNCTION void multiply_steps(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work) {
  Step at = {work.task.wave, 0};
  StepFactors<kType> even = {};
  StepFactors<kType> odd = {};
  if (at.slab * kSlab < p.width) load_step(t, p, work, at, odd, even);
  NO_UNROLL while (at.slab * kSlab < p.width) {
    take_step(t, p, shared, work, at, even, odd);
    if (at.slab * kSlab < p.width) take_step(t, p, shared, work, at, odd, even);
  }
}

// The first slabs of all the waves, with a thread for each row.
template <int kType>
FUNCTION void prefetch_steps(Thread t, Params p, LOCAL const Work& work) {
  const int row = work.task.wave * WAVE + t.lane;
  if (row < work.task.rows && row * (Format<kType>::kBits * kSlab / 8) < kWarmBytes)
    prefetch_values<kType>(work, row, 0, smaller(work.task.waves * kSlab, p.width));
}
