#pragma once

// ops::Project by plain multiply-adds. Each lane holds 32 values of h in registers, so a wave holds a slab of
// 32 * WAVE. In a step, a wave multiplies its slab of a few rows while the next step's codes are on their
// way. The steps are numbered slab by slab and dealt evenly to the waves.

#include "backend/gpu/kernels/project.h"

enum { kSlab = 32 * WAVE };

template <int kType>
struct StepCodes {
  enum { kRows = TOKENS > 1 ? 1 : Format<kType>::kStepRows };
  Codes<kType, 4> of_row[kRows];
};

// A wave's steps, of `step_rows` rows each.
struct Steps {
  int slab, row, left;
};

FUNCTION Steps steps_of(Params p, Task task, int step_rows) {
  const int in_slab = ceil_div(task.rows, step_rows);
  const int all = in_slab * ceil_div(p.width, kSlab);
  const unsigned share = unsigned(all) << (p.gated != 0 ? 1 : 0);
  const unsigned first = share * task.wave / kWaves;
  return {int(first / in_slab), int(first % in_slab) * step_rows,
          int(share * (task.wave + 1) / kWaves - first)};
}

// A lane's part of h, which is zero beyond the width, and the sums of its halves.
struct Inputs {
  Vec8 vec[TOKENS][4];
  float sum[TOKENS][2];
  int slab;
};

template <int kType>
FUNCTION void load_inputs(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work, int slab,
                          LOCAL Inputs& inputs) {
  inputs.slab = slab;
  UNROLL for (int token = 0; token < TOKENS; ++token) {
    DEVICE const bf16* row = work.x + smaller(token, work.task.tokens - 1) * p.x_stride;
    Chunk chunks[4] = {};
    if (kFusesNorm != 0 && p.normed != 0) {
      UNROLL for (int vec = 0; vec < 4; ++vec) {
        const int col = column_of_vec<kType, WAVE>(t.lane, slab, vec);
        if (col < p.width) chunks[vec] = load_chunk(shared.h + staged_place(col));
      }
    } else {
      UNROLL for (int vec = 0; vec < 4; ++vec) {
        const int col = column_of_vec<kType, WAVE>(t.lane, slab, vec);
        if (col < p.width) chunks[vec] = load_chunk(row + col);
      }
    }
    inputs.sum[token][0] = inputs.sum[token][1] = 0.0F;
    UNROLL for (int vec = 0; vec < 4; ++vec) {
      inputs.vec[token][vec] = to_vec(chunks[vec]);
      UNROLL for (int i = 0; i < 8; ++i) inputs.sum[token][vec / 2] += inputs.vec[token][vec].value[i];
    }
  }
}

template <int kType>
FUNCTION StepCodes<kType> load_step(int lane, Params p, LOCAL const Work& work, Steps at) {
  StepCodes<kType> codes;
  UNROLL for (int r = 0; r < StepCodes<kType>::kRows; ++r) codes.of_row[r] =
      load_vecs<kType, WAVE>(p, work, lane, at.slab, at.row + r);
  return codes;
}

// A lane's part of one row's products. Scales, and what the codes have above their values, come in once for
// all the values that share them.
template <int kType>
FUNCTION void multiply_row(CodesParams p, GROUP const float* tables, LOCAL const Codes<kType, 4>& codes,
                           LOCAL const Inputs& inputs, LOCAL float* products) {
  enum { kShares = Format<kType>::kScalesIn32 };
  UNROLL for (int share = 0; share < kShares; ++share) {
    float sums[TOKENS];
    UNROLL for (int token = 0; token < TOKENS; ++token) sums[token] = 0.0F;
    UNROLL for (int index = 0; index < 32 / kShares; ++index) {
      const int vec = 2 * share + index / 8;
      const float code = code_of(tables, codes, vec, index % 8);
      UNROLL for (int token = 0; token < TOKENS; ++token) sums[token] +=
          code * inputs.vec[token][vec].value[index % 8];
    }
    const Scale scale = scale_of(p, tables, codes, 2 * share);
    UNROLL for (int token = 0; token < TOKENS; ++token) {
      const float total =
          kShares == 2 ? inputs.sum[token][share] : inputs.sum[token][0] + inputs.sum[token][1];
      const float product = scaled_product<kType, Format<kType>::kBias>(sums[token], total, scale);
      products[token] = share == 0 ? product : products[token] + product;
    }
  }
}

// Multiplies `codes`, which are those of the step `at`, and moves on to the next.
template <int kType>
FUNCTION void take_step(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work, LOCAL Steps& at,
                        LOCAL Inputs& inputs, LOCAL const StepCodes<kType>& codes,
                        LOCAL StepCodes<kType>& next) {
  enum { kRows = StepCodes<kType>::kRows };
  const Steps now = at;
  at.row = at.row + kRows < work.task.rows ? at.row + kRows : 0;
  at.slab += at.row == 0 ? 1 : 0;
  if (inputs.slab != now.slab) load_inputs<kType>(t, p, shared, work, now.slab, inputs);
  if (--at.left > zero_after(p, codes.of_row[0])) next = load_step<kType>(t.lane, p, work, at);
  float products[kRows * TOKENS];
  UNROLL for (int r = 0; r < kRows; ++r)
      multiply_row(work.part.codes, shared.tables, codes.of_row[r], inputs, products + r * TOKENS);
  add_wave_sums<kRows * TOKENS>(t, products, shared.sums[t.wave] + now.row * TOKENS);
}

// Two sets of codes take turns. With one copied to the other, compilers move the loads behind the products.
template <int kType>
FUNCTION void multiply_steps(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work) {
  Steps at = steps_of(p, work.task, StepCodes<kType>::kRows);
  if (at.left == 0) return;
  StepCodes<kType> even = load_step<kType>(t.lane, p, work, at);
  StepCodes<kType> odd = {};
  Inputs inputs = {};
  inputs.slab = -1;
  NO_UNROLL while (at.left > 0) {
    take_step(t, p, shared, work, at, inputs, even, odd);
    if (at.left > 0) take_step(t, p, shared, work, at, inputs, odd, even);
  }
}

// A lane for each row's slab in the wave's first steps.
template <int kType>
FUNCTION void prefetch_steps(Thread t, Params p, LOCAL const Work& work) {
  enum { kRows = StepCodes<kType>::kRows };
  const Steps at = steps_of(p, work.task, kRows);
  const unsigned ahead = at.row + t.lane;
  const int col = (at.slab + int(ahead / work.task.rows)) * kSlab;
  if (col < p.width && t.lane < at.left * kRows && t.lane * (Format<kType>::kBits * kSlab / 8) < kWarmBytes)
    prefetch_values<kType>(work, int(ahead % work.task.rows), col, smaller(kSlab, p.width - col));
}
