#pragma once

// ops::Project in small groups that need almost no group memory, for chips that hide the wait for memory with
// many waves. A wave takes WAVE_ROWS whole rows, a slab at a time, and each lane keeps
// its own sums to the end. A code is decoded once for all the TOKENS.

#include "backend/gpu/kernels/project_task.h"

enum {
  kWholeRows = WAVE_ROWS > 0 ? WAVE_ROWS : 1,
  kLaneVecs = TOKENS == 1 ? 4 : 2,  // of a slab. A compiler may keep all its inputs in registers at once
};

// For each row, one for each token.
struct RowSums {
  float of[kWholeRows * TOKENS];
};

// A vector of each token's inputs, fit for codes that are read in place. `totals` gains their sums.
template <int kType>
FUNCTION void load_vec_of_inputs(Params p, LOCAL const Work& work, int first_col, int vec, LOCAL Vec8* inputs,
                                 LOCAL float* totals) {
  const int offset = column_of_vec<kType, WAVE, kLaneVecs>(0, 0, vec);  // a constant
  UNROLL for (int token = 0; token < TOKENS; ++token) {
    DEVICE const bf16* row = work.x + smaller(token, work.task.tokens - 1) * p.x_stride + first_col;
    inputs[token] =
        to_vec(kType != kDense || first_col + offset < p.width ? load_chunk(row + offset) : empty_chunk());
    UNROLL for (int i = 0; i < 8; ++i) {
      totals[token] += inputs[token].value[i];
      inputs[token].value[i] *= 1.0F / float(1 << shift_of_code<typename Format<kType>::Coding>(i));
    }
  }
}

template <int kType>
FUNCTION void multiply_slab(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work, int slab,
                            LOCAL RowSums& sums) {
  typedef typename Format<kType>::Coding Coding;
  enum { kVecsInShare = Format<kType>::kScalesIn32 == 2 ? 2 : int(kLaneVecs) };
  Codes<kType, kLaneVecs> codes[kWholeRows];
  UNROLL for (int r = 0; r < kWholeRows; ++r) codes[r] =
      load_vecs<kType, WAVE, kLaneVecs>(p, work, t.lane, slab, work.task.wave * kWholeRows + r);
  UNROLL for (int first = 0; first < kLaneVecs; first += kVecsInShare) {
    RowSums products = {};
    float totals[TOKENS] = {};
    UNROLL for (int vec = first; vec < first + kVecsInShare; ++vec) {
      Vec8 inputs[TOKENS];
      load_vec_of_inputs<kType>(p, work, column_of_vec<kType, WAVE, kLaneVecs>(t.lane, slab, 0), vec, inputs,
                                totals);
      UNROLL for (int r = 0; r < kWholeRows; ++r) {
        UNROLL for (int i = 0; i < 8; ++i) {
          const float code = read_code_in_place<Coding>(shared.tables, codes[r], vec, i);
          UNROLL for (int token = 0; token < TOKENS; ++token) products.of[r * TOKENS + token] +=
              code * inputs[token].value[i];
        }
      }
    }
    UNROLL for (int r = 0; r < kWholeRows; ++r) {
      const Scale scale = scale_of(work.part.codes, shared.tables, codes[r], first);
      UNROLL for (int token = 0; token < TOKENS; ++token) sums.of[r * TOKENS + token] +=
          scaled_product<kType, InPlace<Coding>::kBias>(products.of[r * TOKENS + token], totals[token],
                                                        scale);
    }
  }
}

// Lanes leave the loop as they pass the width.
template <int kType>
FUNCTION void multiply_whole_rows(Thread t, Params p, GROUP Shared& shared, LOCAL const Work& work) {
  RowSums sums = {};
  NO_UNROLL for (int slab = 0; column_of_vec<kType, WAVE, kLaneVecs>(t.lane, slab, 0) < p.width; ++slab)
      multiply_slab<kType>(t, p, shared, work, slab, sums);
  add_wave_sums<kWholeRows * TOKENS>(t, sums.of, shared.sums[t.wave] + work.task.wave * kWholeRows * TOKENS);
}
