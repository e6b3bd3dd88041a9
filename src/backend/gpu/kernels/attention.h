#pragma once

// ops::Attention and, in attention_backward.h, its backward pass: three kernels of one pattern. Each wave
// owns 16 rows, which it keeps in registers, while the rows that they meet stream through group memory, STEP
// at a time in STAGES buffers.
//
//   kernel                 owns     streams   sums
//   attention              q        k, v      out
//   attention_grad_q       q, dout  k, v      dq, and delta = rowsum(dout * out)
//   attention_grad_kv      k, v     q, dout   dk, dv
//
// Scores are computed twice in the backward pass so that no two groups add to the same gradient. Where a head
// would fill the registers, a group sums only OUT_TILES of its 16-column tiles, and holds only HELD_TILES of
// each of its OWNED matrices. It spills the next SPILLED_TILES in group memory, and reads any others again in
// each step. Where the two streamed matrices do not both fit in group memory, they take turns in one buffer.
//
// After by_head, group_x is the block of owned rows, group_y the head, group_z the part of the head's
// columns.
// Constants, such as: OWNED=2 HELD_TILES=3 SPILLED_TILES=2 STAGES=2 BUFFERS=2

struct AttentionPassParams {
  long q_stride, k_stride, v_stride, out_stride;
  long grad_out_stride, grad_q_stride, grad_k_stride, grad_v_stride;
  long statistics_stride;  // of log_sum_exp and of delta
  int queries, keys;
  int kv_heads, heads_per_kv_head;
  float scale, soft_cap;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/attention_softmax.h"

typedef AttentionPassParams Params;

enum {
  kOwnRows = 16 * kWaves,
  kSpilledStride = 16 * SPILLED_TILES + kPad,
  kEven = HEAD_SIZE % 2 == 0,
  kAligned = HEAD_SIZE % 8 == 0,
  kFirst = 0,  // the streamed matrices' buffers
  kSecond = BUFFERS - 1,
  kSkipsSteps = BUFFERS == 2,  // with one buffer, every wave must come to the barriers within a step
};
static_assert(BUFFERS == 2 || STAGES == 1, "a buffer that is shared has one stage");

struct alignas(16) Shared {
  bf16 streamed[BUFFERS][STAGES][STEP * kStride];
  float log_sum_exp[STAGES][STEP];  // of streamed queries
  float delta[STAGES][STEP];
  bf16 spilled[OWNED][SPILLED_TILES > 0 ? kOwnRows* kSpilledStride : 8];
};

// Heads vary fastest along the grid, so that the longest blocks of every head start early.
FUNCTION Thread by_head(Thread t, int heads) {
  t.group_y = t.group_x % heads;
  t.group_x /= heads;
  return t;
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

FUNCTION TileC load_head_tile(Head head, int tile, int lane) {
  return load_tile<bool(kEven)>(head.data + 16 * tile, head.stride, head.rows, HEAD_SIZE - 16 * tile, lane);
}

struct OwnRows {
  TileA held[HELD_TILES];
  GROUP bf16* spilled;
  Head head;
};

// Spilled tiles may be read after the next barrier.
FUNCTION void load_own_rows(Thread t, LOCAL OwnRows& own, Head head, GROUP bf16* spill_area) {
  own.head = head;
  own.spilled = spill_area + 16 * t.wave * kSpilledStride;
  UNROLL for (int i = 0; i < HELD_TILES; ++i) {
    own.held[i] = to_operand(load_head_tile(head, i, t.lane), t.lane);
  }
  NO_UNROLL for (int vec = t.lane; vec < 32 * SPILLED_TILES; vec += WAVE) {
    const int row = vec % 16;
    const int col = 16 * HELD_TILES + vec / 16 * 8;
    const int count = row < head.rows ? HEAD_SIZE - col : 0;
    DEVICE const bf16* from = head.data + row * head.stride + col;
    store_chunk(own.spilled + row * kSpilledStride + vec / 16 * 8,
                kAligned != 0 && count >= 8 ? load_chunk(from) : load_ragged_chunk(from, count));
  }
}

// Which streamed rows the owned rows meet.
struct Span {
  int begin, end;
};

struct Spans {
  Span of_group, of_wave;
  Span of_row[kLaneRows];
};

FUNCTION int count_at_most(DEVICE const int* sorted, int count, int limit) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (sorted[middle] <= limit) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// The keys that queries `first` to `last` see or, with kOwnKeys, the queries that see those keys.
template <bool kOwnKeys>
FUNCTION Span span_of(Params p, DEVICE const int* key_begin, DEVICE const int* key_end, int first, int last) {
  Span span;
  span.begin = kOwnKeys ? count_at_most(key_end, p.queries, first) : key_begin[smaller(first, p.queries - 1)];
  span.end = kOwnKeys ? count_at_most(key_begin, p.queries, last) : key_end[smaller(last, p.queries - 1)];
  return span;
}

template <bool kOwnKeys>
FUNCTION Spans spans_of(Thread t, Params p, DEVICE const int* key_begin, DEVICE const int* key_end,
                        int wave_row) {
  const int group_row = wave_row - 16 * t.wave;
  Spans spans;
  spans.of_group = span_of<kOwnKeys>(p, key_begin, key_end, group_row, group_row + kOwnRows - 1);
  spans.of_wave = span_of<kOwnKeys>(p, key_begin, key_end, wave_row, wave_row + 15);
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = wave_row + row_of(t.lane, slot);
    spans.of_row[slot] = span_of<kOwnKeys>(p, key_begin, key_end, row, row);
  }
  return spans;
}

FUNCTION bool meets_step(Span span, int first_row) {
  return first_row < span.end && first_row + STEP > span.begin;
}

// Later queries see more keys, so their groups start first and the short ones fill the tail.
FUNCTION int first_own_query(Thread t, Params p) {
  return (ceil_div(p.queries, kOwnRows) - 1 - t.group_x) * kOwnRows + 16 * t.wave;
}

// The streamed rows: for each of `heads` heads in turn, `steps` steps from row `begin`.
struct Stream {
  Head first, second;
  DEVICE const float* log_sum_exp;
  DEVICE const float* delta;
  long statistics_stride;
  int begin, steps, heads;
};

FUNCTION void copy_floats(Thread t, GROUP float* to, DEVICE const float* from, int count) {
  copy_block<1, 2 * STEP, true>(t, reinterpret_cast<GROUP bf16*>(to),
                                reinterpret_cast<DEVICE const bf16*>(from), 0, 1, 2 * smaller(count, STEP));
}

template <bool kOwnKeys>
FUNCTION void fetch_rows(Thread t, GROUP bf16* to, LOCAL const Stream& from, Head matrix, int step) {
  const int head = kOwnKeys ? step / from.steps : 0;
  const int row = (step - head * from.steps) * STEP;
  copy_block<STEP, 16 * kHeadTiles, kAligned != 0>(t, to,
                                                   matrix.data + row * matrix.stride + head * HEAD_SIZE,
                                                   matrix.stride, from.first.rows - row, HEAD_SIZE);
}

template <bool kOwnKeys>
FUNCTION void fetch(Thread t, GROUP Shared& shared, LOCAL const Stream& from, int step) {
  const int stage = step % STAGES;
  const int head = kOwnKeys ? step / from.steps : 0;
  const int row = (step - head * from.steps) * STEP;
  const int rows = from.first.rows - row;
  fetch_rows<kOwnKeys>(t, shared.streamed[kFirst][stage], from, from.first, step);
  if (BUFFERS == 2) fetch_rows<kOwnKeys>(t, shared.streamed[kSecond][stage], from, from.second, step);
  if (kOwnKeys) {
    copy_floats(t, shared.log_sum_exp[stage], from.log_sum_exp + head * from.statistics_stride + row, rows);
    copy_floats(t, shared.delta[stage], from.delta + head * from.statistics_stride + row, rows);
  }
  commit_copies();
}

// Returns once `step` is in group memory, with the next step on its way if there is room for it.
template <bool kOwnKeys>
FUNCTION void advance(Thread t, GROUP Shared& shared, LOCAL const Stream& from, int step) {
  if (STAGES == 1) barrier();
  if (STAGES == 1 || step == 0) fetch<kOwnKeys>(t, shared, from, step);
  wait_for_copies<0>();
  barrier();
  if (STAGES == 2 && step + 1 < from.steps * from.heads) fetch<kOwnKeys>(t, shared, from, step + 1);
}

// With one buffer, puts the step's rows of `matrix` in it.
template <bool kOwnKeys>
FUNCTION void take_turn(Thread t, GROUP Shared& shared, LOCAL const Stream& from, Head matrix, int step) {
  if (BUFFERS == 2) return;
  barrier();
  fetch_rows<kOwnKeys>(t, shared.streamed[0][0], from, matrix, step);
  commit_copies();
  wait_for_copies<0>();
  barrier();
}

FUNCTION Stream stream_of_keys(Thread t, Params p, DEVICE const bf16* k, DEVICE const bf16* v, Span span) {
  const int head = t.group_y / p.heads_per_kv_head;
  return {head_of(k, p.k_stride, head, span.begin, span.end),
          head_of(v, p.v_stride, head, span.begin, span.end),
          nullptr,
          nullptr,
          0,
          span.begin,
          ceil_div(span.end - span.begin, STEP),
          1};
}

// scores += left streamed^T, over 16 columns
FUNCTION void dot_tile(LOCAL Scores& scores, LOCAL const TileA& left, GROUP const bf16* streamed, int lane) {
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    multiply_add(scores.tile[j], left, load_b_nk(streamed + 16 * j * kStride, kStride, lane));
  }
}

// scores = own streamed^T
FUNCTION void dot_rows(LOCAL Scores& scores, LOCAL const OwnRows& own, GROUP const bf16* streamed, int lane) {
  UNROLL for (int j = 0; j < kStepTiles; ++j) scores.tile[j] = zero_tile();
  UNROLL for (int i = 0; i < HELD_TILES; ++i) dot_tile(scores, own.held[i], streamed + 16 * i, lane);
  UNROLL for (int i = 0; i < SPILLED_TILES; ++i) {
    dot_tile(scores, load_a_mk(own.spilled + 16 * i, kSpilledStride, lane), streamed + 16 * (HELD_TILES + i),
             lane);
  }
  // Unrolled, this would keep every tile's addresses in the registers that it is meant to save.
  NO_UNROLL for (int i = HELD_TILES + SPILLED_TILES; i < kHeadTiles; ++i) {
    dot_tile(scores, to_operand(load_head_tile(own.head, i, lane), lane), streamed + 16 * i, lane);
  }
}

// sums += weights streamed, in the group's part of the head
FUNCTION void add_weighted_rows(Thread t, LOCAL Sums& sums, LOCAL const Scores& weights,
                                GROUP const bf16* streamed) {
  const int first_tile = OUT_TILES == kHeadTiles ? 0 : t.group_z * OUT_TILES;
  add_weighted_rows<kHeadTiles % OUT_TILES != 0>(sums, weights, streamed, first_tile, t.lane);
}

// Turns dot products into base-2 exponents, VERY_NEGATIVE for the pairs that do not meet.
FUNCTION void scale_and_mask(LOCAL Scores& scores, Params p, LOCAL const Spans& spans, int first_row,
                             int lane) {
  bool all_meet = true;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    all_meet =
        all_meet && first_row >= spans.of_row[slot].begin && first_row + STEP <= spans.of_row[slot].end;
  }
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      scores.tile[j].value[e] = exponent_of(scores.tile[j].value[e], p.scale, p.soft_cap);
    }
  }
  if (all_meet) return;
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      const int row = first_row + 16 * j + column_of(lane, e);
      const Span span = spans.of_row[slot_of(e)];
      if (row < span.begin || row >= span.end) scores.tile[j].value[e] = VERY_NEGATIVE;
    }
  }
}

FUNCTION void store_sums(Thread t, DEVICE bf16* matrix, long stride, int row, int end_row, LOCAL Sums& sums,
                         PerRow factors) {
  scale_rows(sums, factors);
  UNROLL for (int i = 0; i < OUT_TILES; ++i) {
    const int col = 16 * (t.group_z * OUT_TILES + i);
    store_tile<kEven != 0>(matrix + row * stride + long(t.group_y) * HEAD_SIZE + col, stride, end_row - row,
                           HEAD_SIZE - col, t.lane, sums.tile[i]);
  }
}

// Writes the queries' entries of a [heads, queries] matrix, from one of the lanes that hold each.
FUNCTION void store_statistics(Thread t, Params p, DEVICE float* matrix, int row, PerRow values) {
  if (t.group_z != 0 || column_of(t.lane, 0) != 0) return;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const int query = row + row_of(t.lane, slot);
    if (query < p.queries) matrix[t.group_y * p.statistics_stride + query] = values.of[slot];
  }
}

FUNCTION void attention(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q, DEVICE const bf16* k,
                        DEVICE const bf16* v, DEVICE const int* key_begin, DEVICE const int* key_end,
                        DEVICE bf16* out, DEVICE float* log_sum_exp) {
  t = by_head(t, p.kv_heads * p.heads_per_kv_head);
  const int row = first_own_query(t, p);
  const Spans spans = spans_of<false>(t, p, key_begin, key_end, row);
  const Stream keys = stream_of_keys(t, p, k, v, spans.of_group);
  OwnRows queries;
  load_own_rows(t, queries, head_of(q, p.q_stride, t.group_y, row, p.queries), shared.spilled[0]);

  Sums sums;
  clear(sums);
  PerRow highest = per_row(VERY_NEGATIVE / 2);  // above masked scores, which so get no weight
  PerRow total = per_row(0.0F);
  NO_UNROLL for (int step = 0; step < keys.steps; ++step) {
    advance<false>(t, shared, keys, step);
    const int first_key = keys.begin + step * STEP;
    if (kSkipsSteps != 0 && (row >= p.queries || !meets_step(spans.of_wave, first_key))) continue;
    Scores scores;
    dot_rows(scores, queries, shared.streamed[kFirst][step % STAGES], t.lane);
    scale_and_mask(scores, p, spans, first_key, t.lane);
    update_softmax(scores, highest, total, sums);
    take_turn<false>(t, shared, keys, keys.second, step);
    add_weighted_rows(t, sums, scores, shared.streamed[kSecond][step % STAGES]);
  }

  PerRow inverse;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const float denominator = row_sum(total.of[slot]);
    inverse.of[slot] = 1.0F / denominator;
    highest.of[slot] = highest.of[slot] * LN_2 + logarithm(denominator);
  }
  store_sums(t, out, p.out_stride, row, p.queries, sums, inverse);
  store_statistics(t, p, log_sum_exp, row, highest);
}

#endif
