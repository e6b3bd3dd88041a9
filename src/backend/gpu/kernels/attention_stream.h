#pragma once

// The group memory of attention.h's kernels, and how their streamed rows reach it: by copy_async or, with
// VIA_REGISTERS, by waiting in registers while the step before is multiplied. Rows that come that way may
// also be stored in pairs, for the products in which they are weighted. PAIRED_COPIES counts the matrices
// that are: the forward pass's second, which then has no other copy, and otherwise from the first on.
// Constants, such as: PAIRED_COPIES=2

#include "backend/gpu/kernels/attention_warpgroups.h"

enum {
  kOwners = PAIRED != 0 ? kWaves / 2 : kWaves,  // waves with rows of their own: see attention_backward.h
  kWaveRows = TILE_ROWS * ROW_TILES,
  kOwnRows = kWaveRows * kOwners,
  kTeamRows = WARPGROUPS != 0 ? 64 : int(kWaveRows),  // that take or skip a step together
  kFirstSpilled = HELD_TILES + SPILLED_TILES <= kHeadTiles ? HELD_TILES : kHeadTiles - SPILLED_TILES,
  kSpilledStride = Fetched<16 * SPILLED_TILES>::kStride,
  kEven = HEAD_SIZE % 2 == 0,
  kAligned = HEAD_SIZE % 8 == 0,
  kFirst = 0,  // the streamed matrices' buffers
  kSecond = BUFFERS - 1,
  kSkipsSteps = BUFFERS == 2,  // with one buffer, every wave must come to the barriers within a step
};
static_assert(BUFFERS == 2 || STAGES == 1, "a buffer that is shared has one stage");
static_assert(VIA_REGISTERS != 0 || PAIRED_COPIES == 0, "rows are paired in registers");

struct alignas(16) Shared {
  bf16 streamed[BUFFERS * STAGES - LATE_SECOND + (OWNED - 1) * PAIRED_COPIES][STEP * kStride];
  bf16 spilled[OWNED][SPILLED_TILES > 0 ? kOwnRows* kSpilledStride : 8];
  float log_sum_exp[STAGES][STEP];  // of streamed queries
  float delta[STAGES][STEP];
  float handed[PAIRED != 0 ? kOwnRows * STEP : 4];
};

FUNCTION GROUP bf16* streamed_rows(GROUP Shared& shared, int buffer, int stage) {
  return shared.streamed[buffer * STAGES + (LATE_SECOND != 0 && buffer == kSecond ? 0 : stage)];
}

FUNCTION bool has_paired_copy(int buffer) {
  return OWNED == 1 ? PAIRED_COPIES > 0 && buffer == kSecond : buffer < PAIRED_COPIES;
}

// For the product in which the buffer's rows are weighted.
FUNCTION GROUP bf16* weighted_rows(GROUP Shared& shared, int buffer, int stage) {
  return streamed_rows(shared, PAIRED_COPIES > 0 && OWNED == 2 ? 2 + buffer : buffer, stage);
}

// One head of a matrix, from some row on.
struct Head {
  DEVICE const bf16* data;
  long stride;
  int rows;
};

FUNCTION Head head_of(DEVICE const bf16* matrix, long stride, int head, int first_row, int end_row) {
  return {matrix + first_row * stride + long(head) * HEAD_SIZE, stride, end_row - first_row};
}

// The streamed rows: for each of `heads` heads in turn, those from row `begin` on.
struct Stream {
  Head first, second;
  DEVICE const float* log_sum_exp;
  DEVICE const float* delta;
  long statistics_stride;
  int begin, heads;
};

// A step of a stream. `row` counts from its beginning.
struct Step {
  int row, head, stage;
};

template <bool kOwnKeys>
FUNCTION Step step_after(LOCAL const Stream& from, Step step) {
  const bool turns = kOwnKeys && step.row + STEP >= from.first.rows;
  return {turns ? 0 : step.row + STEP, step.head + (turns ? 1 : 0), STAGES - 1 - step.stage};
}

FUNCTION bool has_step(LOCAL const Stream& from, Step step) {
  return step.row < from.first.rows && step.head < from.heads;
}

FUNCTION void fetch_rows(Thread t, GROUP bf16* to, Head matrix, Step step) {
  DEVICE const bf16* from = matrix.data + step.row * matrix.stride + step.head * HEAD_SIZE;
#if WARPGROUPS
  fetch_panels(t, to, from, matrix.stride, matrix.rows - step.row);
#else
  copy_block<STEP, 16 * kHeadTiles, kAligned != 0, kStride>(t, to, from, matrix.stride,
                                                            matrix.rows - step.row, HEAD_SIZE);
#endif
}

// The step's log_sum_exp and delta: four values for each of the first threads, with zeros beyond the last
// row.
struct Statistics {
  GROUP bf16* to;
  DEVICE const bf16* from;
  int count;  // as if they were bf16
};

FUNCTION bool moves_statistics(Thread t) { return t.index < STEP / 2; }

FUNCTION Statistics statistics_of(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step step) {
  const bool is_delta = t.index % 2 != 0;
  const int count = larger(0, smaller(4, from.first.rows - step.row - t.index / 2 * 4));
  GROUP float* to = (is_delta ? shared.delta[step.stage] : shared.log_sum_exp[step.stage]) + t.index / 2 * 4;
  DEVICE const float* all = is_delta ? from.delta : from.log_sum_exp;
  all += step.head * from.statistics_stride + step.row + (count > 0 ? t.index / 2 * 4 : 0);
  return {reinterpret_cast<GROUP bf16*>(to), reinterpret_cast<DEVICE const bf16*>(all), 2 * count};
}

template <bool kOwnKeys>
FUNCTION void fetch(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step step) {
  if (!has_step(from, step)) return;
  fetch_rows(t, streamed_rows(shared, kFirst, step.stage), from.first, step);
  if (BUFFERS == 2 && (LATE_SECOND == 0 || step.row == 0))
    fetch_rows(t, streamed_rows(shared, kSecond, step.stage), from.second, step);
  if (kOwnKeys && moves_statistics(t)) {
    const Statistics statistics = statistics_of(t, shared, from, step);
    copy_async(statistics.to, statistics.from, statistics.count);
  }
  commit_copies();
}

// A thread's part of a step that comes VIA_REGISTERS. In each round it has one chunk of a row, or of a pair
// of rows.
enum {
  kHeadChunks = 2 * kHeadTiles,
  kRowsInRound = PAIRED_COPIES > 0 ? 2 : 1,
  kPendingPlaces = STEP / kRowsInRound * kHeadChunks,
  kPendingRounds = VIA_REGISTERS != 0 ? (kPendingPlaces + THREADS - 1) / THREADS : 1,
};

struct Pending {
  Chunk of_matrix[2][kPendingRounds][kRowsInRound];
  Chunk statistics;
};

FUNCTION bool has_round(Thread t, int round) {
  return kPendingPlaces % THREADS == 0 || round * THREADS + t.index < kPendingPlaces;
}
FUNCTION int row_of_round(Thread t, int round) {
  return int(unsigned(round * THREADS + t.index) / kHeadChunks) * kRowsInRound;
}
FUNCTION int column_of_round(Thread t, int round) {
  return int(unsigned(round * THREADS + t.index) % kHeadChunks) * 8;
}

// The last row stands in for any beyond it, which meet nothing.
template <bool kOwnKeys>
FUNCTION void load_pending(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step step,
                           LOCAL Pending& pending) {
  if (!has_step(from, step)) return;
  UNROLL for (int matrix = 0; matrix < 2; ++matrix) {
    const Head head = matrix == 0 ? from.first : from.second;
    DEVICE const bf16* first = head.data + step.row * head.stride + step.head * HEAD_SIZE;
    UNROLL for (int round = 0; round < kPendingRounds; ++round) {
      const int col = column_of_round(t, round);
      if (!has_round(t, round) || (HEAD_SIZE % 16 != 0 && col >= HEAD_SIZE)) continue;
      UNROLL for (int r = 0; r < kRowsInRound; ++r) {
        const int row = smaller(row_of_round(t, round) + r, from.first.rows - 1 - step.row);
        pending.of_matrix[matrix][round][r] = load_chunk(first + row * head.stride + col);
      }
    }
  }
  if (kOwnKeys && moves_statistics(t)) {
    const Statistics statistics = statistics_of(t, shared, from, step);
    pending.statistics = fetch_vec(statistics.from, statistics.count);
  }
}

template <bool kOwnKeys>
FUNCTION void store_pending(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step step,
                            LOCAL const Pending& pending) {
  UNROLL for (int matrix = 0; matrix < 2; ++matrix) {
    UNROLL for (int round = 0; round < kPendingRounds; ++round) {
      if (!has_round(t, round)) continue;
      const int row = row_of_round(t, round);
      const int col = column_of_round(t, round);
      LOCAL const Chunk* chunks = pending.of_matrix[matrix][round];
      if (has_paired_copy(matrix)) {
        store_paired(weighted_rows(shared, matrix, 0) + place_in_pairs(16 * kHeadTiles, row, col), chunks[0],
                     chunks[kRowsInRound - 1]);
      }
      if (has_paired_copy(matrix) && OWNED == 1) continue;
      UNROLL for (int r = 0; r < kRowsInRound; ++r)
          store_chunk(streamed_rows(shared, matrix, 0) + place_in_block(kStride, row + r, col), chunks[r]);
    }
  }
  if (kOwnKeys && moves_statistics(t))
    store_chunk(statistics_of(t, shared, from, step).to, pending.statistics);
}

template <bool kOwnKeys>
FUNCTION Step first_step(Thread t, GROUP Shared& shared, LOCAL const Stream& from, LOCAL Pending& pending) {
  const Step step = {0, 0, 0};
  commit_copies();
  if (VIA_REGISTERS != 0) load_pending<kOwnKeys>(t, shared, from, step, pending);
  if (STAGES == 2) fetch<kOwnKeys>(t, shared, from, step);
  return step;
}

FUNCTION void await_rows() {
  wait_for_copies<0>();
#if WARPGROUPS
  publish_copies();
#endif
  barrier();
}

// Returns once `step` is in group memory, with the next step on its way if there is room for it.
template <bool kOwnKeys>
FUNCTION void advance(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step step,
                      LOCAL Pending& pending) {
  if (STAGES == 1) barrier();
  if (VIA_REGISTERS != 0) {
    store_pending<kOwnKeys>(t, shared, from, step, pending);
    load_pending<kOwnKeys>(t, shared, from, step_after<kOwnKeys>(from, step), pending);
  } else if (STAGES == 1) {
    fetch<kOwnKeys>(t, shared, from, step);
  }
  await_rows();
  if (STAGES == 2) fetch<kOwnKeys>(t, shared, from, step_after<kOwnKeys>(from, step));
}

// With LATE_SECOND, the second matrix has one stage, and its next rows set out once all waves are done with
// it.
FUNCTION void fetch_second(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Step next) {
  if (LATE_SECOND == 0 || !has_step(from, next)) return;
  barrier();
  fetch_rows(t, streamed_rows(shared, kSecond, 0), from.second, next);
  commit_copies();
}

// With one buffer, puts the step's rows of `matrix` in it.
FUNCTION void take_turn(Thread t, GROUP Shared& shared, Head matrix, Step step) {
  if (BUFFERS == 2) return;
#if WARPGROUPS
  wait_for_products<0>();
#endif
  barrier();
  fetch_rows(t, shared.streamed[0], matrix, step);
  commit_copies();
  await_rows();
}
