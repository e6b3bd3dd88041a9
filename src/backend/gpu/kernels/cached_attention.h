#pragma once

// ops::CachedAttention. The query heads that share a KV head are the rows of one tile, so that keys and
// values are read once. A group takes one such tile (group_x) of one query (group_y) over one split of its
// keys (group_z), STEP keys at a time. The first waves find the scores of 16 keys each, and then every wave
// sums OUT_TILES of the values' 16-column tiles. The next keys arrive while the values are summed, and the
// next values while the scores are found. With one of the BUFFERS, keys and values take turns in it.
// Without HOLDS_QUERIES, those are read again in each step.
//
// A query that needs only one split is finished here. For the others, merge_splits.h weighs what each split
// leaves in the partials, as SplitParams lays them out.
// Constants, such as: USED_ROWS=8 BUFFERS=2 HOLDS_QUERIES=1

#include "backend/gpu/kernels/merge_splits.h"

struct CachedAttentionParams {
  SplitParams split;
  long q_stride, keys_stride, values_stride;
  int heads_per_kv_head;
  int least_steps;  // in every split but a query's last
  int has_sinks, unused;
  float scale, soft_cap;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/attention_softmax.h"

typedef CachedAttentionParams Params;

static_assert(int(kStepTiles) <= int(kWaves) && OUT_TILES * kWaves >= kHeadTiles, "the waves cover a step");

struct alignas(16) Shared {
  bf16 cached[BUFFERS][STEP * kStride];  // keys, and then values
  bf16 queries[HOLDS_QUERIES != 0 ? TILE_ROWS * kStride : 8];
  float scores[kStepTiles][16 * TILE_ROWS];  // as [value][lane]
};

// What a group attends to. Splits that the query does not use have no keys.
struct Task {
  long first_key;
  int keys, used_splits;
  int kv_head, head, heads;
};

FUNCTION Task task_of(Thread t, Params p, DEVICE const int* key_begin, DEVICE const int* key_end) {
  const int begin = key_begin[t.group_y];
  const int length = key_end[t.group_y] - begin;
  const int share = STEP * larger(p.least_steps, ceil_div(length, STEP * p.split.splits));
  const int tiles = ceil_div(p.heads_per_kv_head, 16);
  Task task;
  task.first_key = long(begin) + t.group_z * share;
  task.keys = smaller(share, length - t.group_z * share);
  task.used_splits = ceil_div(length, share);
  task.kv_head = t.group_x / tiles;
  task.head = task.kv_head * p.heads_per_kv_head + t.group_x % tiles * 16;
  task.heads = smaller(16, (task.kv_head + 1) * p.heads_per_kv_head - task.head);
  return task;
}

// While the kernels before it finish, the first keys and values can be on their way. No op writes key ranges.
FUNCTION void warm_up(Thread t, Params p, DEVICE const bf16* /*q*/, DEVICE const bf16* keys,
                      DEVICE const bf16* values, DEVICE const int* key_begin, DEVICE const int* key_end,
                      DEVICE const float* /*sinks*/, DEVICE bf16* /*out*/, DEVICE float* /*partials*/) {
  enum { kKeys = 128, kLines = (HEAD_SIZE + 63) / 64 };  // lines of 128 bytes
  const Task task = task_of(t, p, key_begin, key_end);
  NO_UNROLL for (int i = t.index; i < smaller(task.keys, kKeys) * kLines; i += THREADS) {
    const long key = task.first_key + i / kLines;
    const int col = task.kv_head * HEAD_SIZE + i % kLines * 64;
    prefetch(keys + key * p.keys_stride + col);
    prefetch(values + key * p.values_stride + col);
  }
}

// Starts a batch of copies, of `rows` heads. The rest of the block repeats the last one or is zero, and is
// masked later. Where copies are not asynchronous, every load comes before the first store.
template <int kRows>
FUNCTION void fetch_heads(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows) {
  enum { kAcross = 2 * kHeadTiles, kChunks = kRows * kAcross, kRounds = (kChunks + THREADS - 1) / THREADS };
  if (HEAD_SIZE % 16 != 0) {
    copy_block<kRows, 16 * kHeadTiles, HEAD_SIZE % 8 == 0, kStride>(t, to, from, stride, rows, HEAD_SIZE);
    return commit_copies();
  }
  UNROLL for (int round = 0; round < kRounds; ++round) {
    const int chunk = round * THREADS + t.index;
    const int row = chunk / kAcross;
    const int col = chunk % kAcross * 8;
    if (kChunks % THREADS == 0 || chunk < kChunks)
      copy_async(to + place_in_block(kStride, row, col), from + smaller(row, rows - 1) * stride + col, 8);
  }
  commit_copies();
}

// The base-2 exponents of the wave's 16 keys, of which the step has `count` in all.
FUNCTION void find_scores(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q, int heads,
                          int count) {
  TileC dots = zero_tile();
  UNROLL for (int i = 0; i < kHeadTiles; ++i) {
    const TileA queries = HOLDS_QUERIES != 0
                              ? load_a_mk(head_tile(shared.queries, 0, i, t.lane), kStride, t.lane)
                              : to_operand(load_tile<true>(q + 16 * i, HEAD_SIZE, heads, 16, t.lane), t.lane);
    multiply_add(dots, queries, load_b_nk(head_tile(shared.cached[0], t.wave, i, t.lane), kStride, t.lane));
  }
  UNROLL for (int e = 0; e < kTileValues; ++e) {
    const bool seen = 16 * t.wave + column_of(t.lane, e) < count;
    if (row_of(t.lane, slot_of(e)) >= USED_ROWS) continue;
    shared.scores[t.wave][e * WAVE + t.lane] =
        seen ? exponent_of(dots.value[e], p.scale, p.soft_cap) : VERY_NEGATIVE;
  }
}

// Where the heads fill only USED_ROWS of the tile, the compiler can drop the softmax of the others.
FUNCTION Scores shared_scores(Thread t, GROUP Shared& shared) {
  Scores scores;
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      scores.tile[j].value[e] =
          row_of(t.lane, slot_of(e)) < USED_ROWS ? shared.scores[j][e * WAVE + t.lane] : 0.0F;
    }
  }
  return scores;
}

// The tile's `rows` heads, from `head` on.
FUNCTION void store_split(Thread t, SplitParams p, DEVICE float* partials, int head, int rows,
                          LOCAL const Sums& sums, PerRow log_totals) {
  const long first = (long(t.group_y) * p.heads + head) * p.splits + t.group_z;
  UNROLL for (int i = 0; i < OUT_TILES; ++i) {
    UNROLL for (int e = 0; e < kTileValues; e += 2) {
      const int row = row_of(t.lane, slot_of(e));
      const int col = 16 * (t.wave * OUT_TILES + i) + column_of(t.lane, e);
      if (row >= rows || col >= p.width) continue;
      // Two values in one store.
      const unsigned long low = as_bits(sums.tile[i].value[e]);
      const unsigned long high = as_bits(sums.tile[i].value[e + 1]);
      DEVICE float* at = partials + (first + row * p.splits) * p.width + col;
      *reinterpret_cast<DEVICE unsigned long*>(at) = low | (high << 32);
    }
  }
  if (t.wave != 0 || column_of(t.lane, 0) != 0) return;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = row_of(t.lane, slot);
    if (row < rows) partials[p.totals_start + first + row * p.splits] = log_totals.of[slot];
  }
}

// A sink is a score that the first split has seen before it starts.
FUNCTION void start_with_sinks(Thread t, DEVICE const float* sinks, int heads, LOCAL PerRow& highest,
                               LOCAL PerRow& total) {
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    highest.of[slot] = sinks[smaller(row_of(t.lane, slot), heads - 1)] * LOG2_E;
    total.of[slot] = column_of(t.lane, 0) == 0 ? 1.0F : 0.0F;
  }
}

FUNCTION void cached_attention(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q,
                               DEVICE const bf16* keys, DEVICE const bf16* values,
                               DEVICE const int* key_begin, DEVICE const int* key_end,
                               DEVICE const float* sinks, DEVICE bf16* out, DEVICE float* partials) {
  const Task task = task_of(t, p, key_begin, key_end);
  if (task.keys <= 0) return;
  keys += task.first_key * p.keys_stride + task.kv_head * HEAD_SIZE;
  values += task.first_key * p.values_stride + task.kv_head * HEAD_SIZE;
  q += t.group_y * p.q_stride + task.head * HEAD_SIZE;
  fetch_heads<STEP>(t, shared.cached[0], keys, p.keys_stride, task.keys);
  if (HOLDS_QUERIES != 0) fetch_heads<TILE_ROWS>(t, shared.queries, q, HEAD_SIZE, task.heads);
  if (t.group_x == 0 && t.group_z == 0 && t.index == 0)
    partials[p.split.used_start + t.group_y] = float(task.used_splits);

  Sums sums;
  clear(sums);
  PerRow highest = per_row(VERY_NEGATIVE / 2);  // above masked scores, which so get no weight
  PerRow total = per_row(0.0F);
  if (p.has_sinks != 0 && t.group_z == 0) start_with_sinks(t, sinks + task.head, task.heads, highest, total);
  NO_UNROLL for (int count = task.keys; count > 0; count -= STEP) {
    if (BUFFERS == 2) fetch_heads<STEP>(t, shared.cached[BUFFERS - 1], values, p.values_stride, count);
    wait_for_copies<BUFFERS - 1>();
    barrier();
    if (t.wave < kStepTiles) find_scores(t, p, shared, q, task.heads, count);
    if (BUFFERS == 1) barrier();
    if (BUFFERS == 1) fetch_heads<STEP>(t, shared.cached[0], values, p.values_stride, count);
    wait_for_copies<0>();
    barrier();
    keys += STEP * p.keys_stride;
    values += STEP * p.values_stride;
    const bool has_more = count > STEP;
    if (BUFFERS == 2 && has_more) fetch_heads<STEP>(t, shared.cached[0], keys, p.keys_stride, count - STEP);
    Scores scores = shared_scores(t, shared);
    update_softmax(scores, highest, total, sums);
    add_weighted_rows<(OUT_TILES * kWaves > kHeadTiles), 1>(&sums, &scores, shared.cached[BUFFERS - 1],
                                                            t.wave * OUT_TILES, t.lane);
    if (has_more) barrier();
    if (BUFFERS == 1 && has_more) fetch_heads<STEP>(t, shared.cached[0], keys, p.keys_stride, count - STEP);
  }

  PerRow inverse;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const float denominator = row_sum(total.of[slot]);
    inverse.of[slot] = 1.0F / denominator;
    highest.of[slot] += logarithm(denominator) * LOG2_E;
  }
  scale_rows(sums, inverse);
  if (task.used_splits > 1) return store_split(t, p.split, partials, task.head, task.heads, sums, highest);
  out += t.group_y * p.split.out_stride + task.head * HEAD_SIZE;
  UNROLL for (int i = 0; i < OUT_TILES; ++i) {
    const int col = 16 * (t.wave * OUT_TILES + i);
    store_tile<HEAD_SIZE % 2 == 0>(out + col, HEAD_SIZE, task.heads, HEAD_SIZE - col, t.lane, sums.tile[i]);
  }
}

#endif
