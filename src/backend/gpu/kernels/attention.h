#pragma once

// ops::Attention and, in attention_backward.h, its backward pass: three kernels of one pattern. Each wave
// owns ROW_TILES tiles of rows, which it keeps in registers, while the rows that they meet stream through
// group memory, STEP at a time in STAGES buffers.
//
//   kernel                 owns     streams   sums
//   attention              q        k, v      out
//   attention_grad_q       q, dout  k, v      dq, and delta = rowsum(dout * out)
//   attention_grad_kv      k, v     q, dout   dk, dv
//
// Scores are computed twice in the backward pass so that no two groups add to the same gradient. Where a head
// would fill the registers, a group sums only OUT_TILES of its 16-column tiles, and holds only HELD_TILES of
// each of its OWNED matrices. It spills the next SPILLED_TILES in group memory, and reads any others again in
// each step. If the two counts add up to more than the head, held tiles come by way of group memory, which is
// quicker. Where the two streamed matrices do not both fit in group memory, they take turns in one buffer.
//
// With WARPGROUPS, attention_warpgroups.h does the products, and the whole head is spilled. LATE_SECOND is
// only for attention_grad_q.
//
// After by_head, group_x is the block of owned rows, group_y the head, group_z the part of the head's
// columns.
// Constants, such as: OWNED=2 HELD_TILES=3 SPILLED_TILES=2 STAGES=2 BUFFERS=2 ROW_TILES=1 PAIRED=0
// Constants, such as: WARPGROUPS=0 LATE_SECOND=0

struct AttentionPassParams {
  long q_stride, k_stride, v_stride, out_stride;
  long grad_out_stride, grad_q_stride, grad_k_stride, grad_v_stride;
  long statistics_stride;  // of log_sum_exp and of delta
  int queries, keys;
  int kv_heads, heads_per_kv_head;
  float scale, soft_cap;
  // Where keys are few, the groups along y split their query heads, and each writes matrices of its own.
  int heads_in_split;
  int unused;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/attention_stream.h"

typedef AttentionPassParams Params;

// Heads vary fastest along the grid, so that the longest blocks of every head start early.
FUNCTION Thread by_head(Thread t, int heads) {
  t.group_y = t.group_x % heads;
  t.group_x /= heads;
  return t;
}

FUNCTION TileC load_head_tile(Head head, int row_tile, int tile, int lane) {
  return load_tile<bool(kEven)>(head.data + TILE_ROWS * row_tile * head.stride + 16 * tile, head.stride,
                                head.rows - TILE_ROWS * row_tile, HEAD_SIZE - 16 * tile, lane);
}

// A warpgroup's products take their addresses from scalar registers, and overlap only where the compiler can
// tell that all lanes come to them.
FUNCTION int as_scalar(int x) { return WARPGROUPS != 0 ? same_in_wave(x) : x; }

FUNCTION int owner_of(Thread t) { return as_scalar(PAIRED != 0 ? t.wave % kOwners : t.wave); }

struct OwnRows {
  TileA held[ROW_TILES][HELD_TILES];
  GROUP bf16* spilled;
  Head head;
};

// Spilled tiles come with the next batch of copies.
FUNCTION void fetch_own_rows(Thread t, LOCAL OwnRows& own, Head head, GROUP bf16* spill_area) {
  own.head = head;
  own.spilled = spill_area + kWaveRows * owner_of(t) / kTeamRows * kTeamRows * kSpilledStride;
  enum { kAcross = SPILLED_TILES > 0 ? 2 * SPILLED_TILES : 1 };
  NO_UNROLL for (int vec = t.lane; vec < 2 * kWaveRows * SPILLED_TILES; vec += WAVE) {
    const int row = vec / kAcross;
    const int col = 16 * kFirstSpilled + vec % kAcross * 8;
    const int count = row < head.rows ? larger(0, smaller(8, HEAD_SIZE - col)) : 0;
#if WARPGROUPS
    GROUP bf16* to =
        own.spilled + col / kPanelSide * kPanel + place_in_panel(t.wave % 4 * 16 + row, col % kPanelSide);
#else
    GROUP bf16* to = own.spilled + place_in_block(kSpilledStride, row, vec % kAcross * 8);
#endif
    DEVICE const bf16* from = head.data + row * head.stride + col;
    if (kAligned != 0) copy_async(to, from, count);
    if (kAligned == 0) store_chunk(to, load_ragged_chunk(from, count));
  }
}

FUNCTION TileA load_spilled(LOCAL const OwnRows& own, int row_tile, int tile, int lane) {
  GROUP const bf16* rows = own.spilled + TILE_ROWS * row_tile * kSpilledStride;
  return load_a_mk(tile_at(rows, kSpilledStride, 16 * (tile - kFirstSpilled), lane), kSpilledStride, lane);
}

// After first_step(). The whole group calls it.
FUNCTION void hold_own_rows(Thread t, LOCAL OwnRows& own) {
  if (SPILLED_TILES > 0) wait_for_copies<0>();
  if (WARPGROUPS != 0) return;
  if (kFirstSpilled < HELD_TILES) barrier();
  UNROLL for (int r = 0; r < ROW_TILES; ++r) {
    UNROLL for (int i = 0; i < HELD_TILES; ++i) {
      own.held[r][i] = i < kFirstSpilled ? to_operand(load_head_tile(own.head, r, i, t.lane), t.lane)
                                         : load_spilled(own, r, i, t.lane);
    }
  }
}

// Which streamed rows the owned rows meet.
struct Span {
  int begin, end;
};

struct Spans {
  Span of_group, of_team;
  Span of_row[ROW_TILES][kLaneRows];
};

// The keys that query `row` sees start at key_begin[row]. The queries that see key `row` start after those
// whose key_end is at most `row`, and this is one round of a binary search for their count.
template <bool kOwnKeys>
FUNCTION void refine(Params p, DEVICE const int* key_begin, DEVICE const int* key_end, int bit, int first,
                     int last, LOCAL Span& span) {
  if (!kOwnKeys) {
    span = {key_begin[smaller(first, p.queries - 1)], key_end[smaller(last, p.queries - 1)]};
    return;
  }
  const Span tried = {smaller(span.begin + bit, p.queries), smaller(span.end + bit, p.queries)};
  span.begin = key_end[tried.begin - 1] <= first ? tried.begin : span.begin;
  span.end = key_begin[tried.end - 1] <= last ? tried.end : span.end;
}

// The searches go in step, so that their loads overlap.
template <bool kOwnKeys>
FUNCTION Spans spans_of(Thread t, Params p, DEVICE const int* key_begin, DEVICE const int* key_end,
                        int wave_row) {
  const int group_row = wave_row - kWaveRows * owner_of(t);
  const int team_row = wave_row / kTeamRows * kTeamRows;
  Spans spans = {};
  int bit = 1;
  while (kOwnKeys && 2 * bit <= p.queries) bit *= 2;
  NO_UNROLL for (; bit > 0; bit /= 2) {
    refine<kOwnKeys>(p, key_begin, key_end, bit, group_row, group_row + kOwnRows - 1, spans.of_group);
    refine<kOwnKeys>(p, key_begin, key_end, bit, team_row, team_row + kTeamRows - 1, spans.of_team);
    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
        const int row = wave_row + TILE_ROWS * r + row_of(t.lane, slot);
        refine<kOwnKeys>(p, key_begin, key_end, bit, row, row, spans.of_row[r][slot]);
      }
    }
  }
  if (!kOwnKeys && team_row >= p.queries) spans.of_team = {0, 0};
  spans.of_group = {as_scalar(spans.of_group.begin), as_scalar(spans.of_group.end)};
  spans.of_team = {as_scalar(spans.of_team.begin), as_scalar(spans.of_team.end)};
  return spans;
}

FUNCTION bool meets_step(Span span, int first_row) {
  return first_row < span.end && first_row + STEP > span.begin;
}

// Later queries see more keys, so their groups start first and the short ones fill the tail.
FUNCTION int first_own_query(Thread t, Params p) {
  return (ceil_div(p.queries, kOwnRows) - 1 - t.group_x) * kOwnRows + kWaveRows * t.wave;
}

FUNCTION Stream stream_of_keys(Thread t, Params p, DEVICE const bf16* k, DEVICE const bf16* v, Span span) {
  const int head = t.group_y / p.heads_per_kv_head;
  return {head_of(k, p.k_stride, head, span.begin, span.end),
          head_of(v, p.v_stride, head, span.begin, span.end),
          nullptr,
          nullptr,
          0,
          span.begin,
          1};
}

// Below, `scores` and `sums` are arrays, with one for each tile of the wave's rows.

// scores += left streamed^T, over one tile of the head
FUNCTION void dot_tile(LOCAL Scores* scores, LOCAL const TileA* left, GROUP const bf16* streamed, int tile,
                       int lane) {
  UNROLL for (int j = 0; j < kStepTiles; j += kTilesAtOnce) {
    RightTiles right;
    UNROLL for (int n = 0; n < kTilesAtOnce; ++n) right.tile[n] =
        load_b_nk(head_tile(streamed, smaller(j + n, kStepTiles - 1), tile, lane), kStride, lane);
    UNROLL for (int r = 0; r < ROW_TILES; ++r)
        multiply_add_across(scores[r].tile + j, left[r], right, kStepTiles - j);
  }
}

// scores = own streamed^T, once await_dots() has returned
FUNCTION void dot_rows(LOCAL Scores* scores, LOCAL const OwnRows& own, GROUP const bf16* streamed, int lane) {
  UNROLL for (int j = 0; j < ROW_TILES * kStepTiles; ++j) scores[j / kStepTiles].tile[j % kStepTiles] =
      zero_tile();
#if WARPGROUPS
  dot_panels(scores[0], own.spilled, streamed);
#else
  TileA left[ROW_TILES];
  UNROLL for (int i = 0; i < HELD_TILES; ++i) {
    UNROLL for (int r = 0; r < ROW_TILES; ++r) left[r] = own.held[r][i];
    dot_tile(scores, left, streamed, i, lane);
  }
  UNROLL for (int i = HELD_TILES; i < kFirstSpilled + SPILLED_TILES; ++i) {
    UNROLL for (int r = 0; r < ROW_TILES; ++r) left[r] = load_spilled(own, r, i, lane);
    dot_tile(scores, left, streamed, i, lane);
  }
  // Unrolled, this would keep every tile's addresses in the registers that it is meant to save.
  NO_UNROLL for (int i = kFirstSpilled + SPILLED_TILES; i < kHeadTiles; ++i) {
    UNROLL for (int r = 0; r < ROW_TILES; ++r) left[r] =
        to_operand(load_head_tile(own.head, r, i, lane), lane);
    dot_tile(scores, left, streamed, i, lane);
  }
#endif
}

// kLater calls of dot_rows() have followed the one for these scores.
template <int kLater>
FUNCTION void await_dots(LOCAL Scores* scores) {
#if WARPGROUPS
  wait_for_products<kLater>();
  pin(scores[0].tile);
#else
  static_cast<void>(scores);
#endif
}

FUNCTION int first_out_tile(Thread t) { return OUT_TILES == kHeadTiles ? 0 : t.group_z * OUT_TILES; }

// sums += weights streamed, in the group's part of the head
FUNCTION void add_weighted_rows(Thread t, LOCAL Sums* sums, LOCAL const Scores* weights,
                                GROUP const bf16* streamed) {
#if WARPGROUPS
  add_weighted_panels(sums[0], weights[0], streamed + first_out_tile(t) / 4 * kPanel, t.lane);
#else
  add_weighted_rows<kHeadTiles % OUT_TILES != 0, ROW_TILES, (PAIRED_COPIES > 0)>(sums, weights, streamed,
                                                                                 first_out_tile(t), t.lane);
#endif
}

// Turns dot products into base-2 exponents, VERY_NEGATIVE for the pairs that do not meet.
FUNCTION void scale_and_mask(LOCAL Scores& scores, Params p, LOCAL const Span* of_row, int first_row,
                             int lane) {
  bool all_meet = true;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    all_meet = all_meet && first_row >= of_row[slot].begin && first_row + STEP <= of_row[slot].end;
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
      const Span span = of_row[slot_of(e)];
      if (row < span.begin || row >= span.end) scores.tile[j].value[e] = VERY_NEGATIVE;
    }
  }
}

FUNCTION void store_sums(Thread t, DEVICE bf16* matrix, long stride, int row, int end_row, LOCAL Sums& sums,
                         PerRow factors) {
  scale_rows(sums, factors);
  UNROLL for (int i = 0; i < OUT_TILES; ++i) {
    const int col = 16 * (first_out_tile(t) + i);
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
  OwnRows queries;
  fetch_own_rows(t, queries, head_of(q, p.q_stride, t.group_y, row, p.queries), shared.spilled[0]);
  const Spans spans = spans_of<false>(t, p, key_begin, key_end, row);
  const Stream keys = stream_of_keys(t, p, k, v, spans.of_group);
  Pending pending = {};
  Step step = first_step<false>(t, shared, keys, pending);
  hold_own_rows(t, queries);

  Sums sums[ROW_TILES];
  PerRow highest[ROW_TILES];
  PerRow total[ROW_TILES];
  UNROLL for (int r = 0; r < ROW_TILES; ++r) {
    clear(sums[r]);
    highest[r] = per_row(VERY_NEGATIVE / 2);  // above masked scores, which so get no weight
    total[r] = per_row(0.0F);
  }
  NO_UNROLL for (; has_step(keys, step); step = step_after<false>(keys, step)) {
    advance<false>(t, shared, keys, step, pending);
    const int first_key = keys.begin + step.row;
    if (kSkipsSteps != 0 && !meets_step(spans.of_team, first_key)) continue;
    Scores scores[ROW_TILES];
    dot_rows(scores, queries, streamed_rows(shared, kFirst, step.stage), t.lane);
    await_dots<0>(scores);
    UNROLL for (int r = 0; r < ROW_TILES; ++r)
        scale_and_mask(scores[r], p, spans.of_row[r], first_key, t.lane);
    UNROLL for (int r = 0; r < ROW_TILES; ++r) update_softmax(scores[r], highest[r], total[r], sums[r]);
    take_turn(t, shared, keys.second, step);
    add_weighted_rows(t, sums, scores, weighted_rows(shared, kSecond, step.stage));
  }

  UNROLL for (int r = 0; r < ROW_TILES; ++r) {
    PerRow inverse;
    UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
      const float denominator = row_sum(total[r].of[slot]);
      inverse.of[slot] = 1.0F / denominator;
      highest[r].of[slot] = highest[r].of[slot] * LN_2 + logarithm(denominator);
    }
    store_sums(t, out, p.out_stride, row + TILE_ROWS * r, p.queries, sums[r], inverse);
    store_statistics(t, p, log_sum_exp, row + TILE_ROWS * r, highest[r]);
  }
}

#endif
