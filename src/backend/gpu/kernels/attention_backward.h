#pragma once

// ops::AttentionBackward, in the two kernels that attention.h describes. Only the paired form of the second
// takes more than one tile of rows in a wave.

#include "backend/gpu/kernels/attention.h"

// rowsum(a * b)
FUNCTION PerRow dot_each_row(Head a, Head b, int lane) {
  PerRow dots = per_row(0.0F);
  enum { kInFlight = kHeadTiles % OUT_TILES == 0 ? OUT_TILES : 1 };  // in the registers of the later sums
  NO_UNROLL for (int first = 0; first < kHeadTiles; first += kInFlight) {
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      const TileC left = load_head_tile(a, 0, first + i, lane);
      const TileC right = load_head_tile(b, 0, first + i, lane);
      UNROLL for (int e = 0; e < kTileValues; ++e) dots.of[slot_of(e)] += left.value[e] * right.value[e];
    }
  }
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) dots.of[slot] = row_sum(dots.of[slot]);
  return dots;
}

// The weight of a score's gradient: its softmax weight, times the soft cap's slope at its `exponent`.
FUNCTION float through_cap(Params p, float weight, float exponent) {
  return SOFT_CAP == 0 ? weight : weight * slope_of_cap(exponent * (LN_2 / p.soft_cap));
}

// With P the softmax: dS = P * (dout v^T - delta), and dq = scale * dS k.
FUNCTION void attention_grad_q(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q,
                               DEVICE const bf16* k, DEVICE const bf16* v, DEVICE const int* key_begin,
                               DEVICE const int* key_end, DEVICE const bf16* out,
                               DEVICE const float* log_sum_exp, DEVICE const bf16* grad_out,
                               DEVICE float* delta, DEVICE bf16* grad_q) {
  t = by_head(t, p.kv_heads * p.heads_per_kv_head);
  const int row = first_own_query(t, p);
  OwnRows queries;
  OwnRows grads;
  fetch_own_rows(t, queries, head_of(q, p.q_stride, t.group_y, row, p.queries), shared.spilled[0]);
  fetch_own_rows(t, grads, head_of(grad_out, p.grad_out_stride, t.group_y, row, p.queries),
                 shared.spilled[OWNED - 1]);
  const Spans spans = spans_of<false>(t, p, key_begin, key_end, row);
  const Stream keys = stream_of_keys(t, p, k, v, spans.of_group);
  Pending pending = {};
  Step step = first_step<false>(t, shared, keys, pending);

  const PerRow deltas =
      dot_each_row(grads.head, head_of(out, p.out_stride, t.group_y, row, p.queries), t.lane);
  store_statistics(t, p, delta, row, deltas);
  PerRow offsets;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const int query = smaller(row + row_of(t.lane, slot), p.queries - 1);
    offsets.of[slot] = log_sum_exp[t.group_y * p.statistics_stride + query] * LOG2_E;
  }
  hold_own_rows(t, queries);
  hold_own_rows(t, grads);

  Sums sums;
  clear(sums);
  NO_UNROLL for (; has_step(keys, step); step = step_after<false>(keys, step)) {
    advance<false>(t, shared, keys, step, pending);
    const int first_key = keys.begin + step.row;
    const bool meets = kSkipsSteps == 0 || meets_step(spans.of_team, first_key);
    Scores scores;
    if (meets) {
      Scores grad_scores;
      dot_rows(&scores, queries, streamed_rows(shared, kFirst, step.stage), t.lane);
      take_turn(t, shared, keys.second, step);
      dot_rows(&grad_scores, grads, streamed_rows(shared, kSecond, step.stage), t.lane);
      await_dots<1>(&scores);
      scale_and_mask(scores, p, spans.of_row[0], first_key, t.lane);
      UNROLL for (int j = 0; j < kStepTiles; ++j) {
        UNROLL for (int e = 0; e < kTileValues; ++e) {
          const float exponent = scores.tile[j].value[e];
          scores.tile[j].value[e] = through_cap(p, power_of_two(exponent - offsets.of[slot_of(e)]), exponent);
        }
      }
      await_dots<0>(&grad_scores);
      UNROLL for (int j = 0; j < kStepTiles; ++j) {
        UNROLL for (int e = 0; e < kTileValues; ++e) scores.tile[j].value[e] *=
            grad_scores.tile[j].value[e] - deltas.of[slot_of(e)];
      }
    }
    fetch_second(t, shared, keys, step_after<false>(keys, step));
    if (!meets) continue;
    take_turn(t, shared, keys.first, step);
    add_weighted_rows(t, &sums, &scores, weighted_rows(shared, kFirst, step.stage));
  }
  store_sums(t, grad_q, p.grad_q_stride, row, p.queries, sums, per_row(p.scale));
}

FUNCTION Stream stream_of_queries(Thread t, Params p, DEVICE const bf16* q, DEVICE const bf16* grad_out,
                                  DEVICE const float* log_sum_exp, DEVICE const float* delta, Span span,
                                  int split) {
  const int head = t.group_y * p.heads_per_kv_head + split * p.heads_in_split;
  const int begin = span.begin / 4 * 4;  // the statistics move four at a time
  return {head_of(q, p.q_stride, head, begin, span.end),
          head_of(grad_out, p.grad_out_stride, head, begin, span.end),
          log_sum_exp + head * p.statistics_stride + begin,
          delta + head * p.statistics_stride + begin,
          p.statistics_stride,
          begin,
          smaller(p.heads_in_split, p.heads_per_kv_head - split * p.heads_in_split)};
}

// Turns the exponents of keys and streamed queries into P^T. `sloped` gets that, times the cap's slope.
FUNCTION void find_weights(LOCAL Scores& scores, LOCAL Scores& sloped, Params p,
                           GROUP const float* log_sum_exp, int lane) {
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      const float exponent = scores.tile[j].value[e];
      scores.tile[j].value[e] = power_of_two(exponent - log_sum_exp[16 * j + column_of(lane, e)] * LOG2_E);
      sloped.tile[j].value[e] = through_cap(p, scores.tile[j].value[e], exponent);
    }
  }
}

// Turns the dot products of values with dout into dS^T.
FUNCTION void find_score_gradients(LOCAL Scores& grads, LOCAL const Scores& sloped, GROUP const float* delta,
                                   int lane) {
  UNROLL for (int j = 0; j < kStepTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      grads.tile[j].value[e] =
          sloped.tile[j].value[e] * (grads.tile[j].value[e] - delta[16 * j + column_of(lane, e)]);
    }
  }
}

// dv = P^T dout and dk = scale * dS^T q, summed over the query heads that share the KV head.
FUNCTION void attention_grad_kv(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q,
                                DEVICE const bf16* k, DEVICE const bf16* v, DEVICE const int* key_begin,
                                DEVICE const int* key_end, DEVICE const float* log_sum_exp,
                                DEVICE const bf16* grad_out, DEVICE const float* delta, DEVICE bf16* grad_k,
                                DEVICE bf16* grad_v) {
  const int split = t.group_y;
  grad_k += split * p.keys * p.grad_k_stride;
  grad_v += split * p.keys * p.grad_v_stride;
  t = by_head(t, p.kv_heads);
  const int row = t.group_x * kOwnRows + kWaveRows * owner_of(t);
  OwnRows keys;
  OwnRows values;
  fetch_own_rows(t, keys, head_of(k, p.k_stride, t.group_y, row, p.keys), shared.spilled[0]);
  fetch_own_rows(t, values, head_of(v, p.v_stride, t.group_y, row, p.keys), shared.spilled[OWNED - 1]);
  const Spans spans = spans_of<true>(t, p, key_begin, key_end, row);
  const Stream queries = stream_of_queries(t, p, q, grad_out, log_sum_exp, delta, spans.of_group, split);
  Pending pending = {};
  Step step = first_step<true>(t, shared, queries, pending);
  hold_own_rows(t, keys);
  hold_own_rows(t, values);

  Sums key_sums;
  Sums value_sums;
  clear(key_sums);
  clear(value_sums);
  NO_UNROLL for (; has_step(queries, step); step = step_after<true>(queries, step)) {
    advance<true>(t, shared, queries, step, pending);
    if (kSkipsSteps != 0 && !meets_step(spans.of_team, queries.begin + step.row)) continue;
    Scores scores;
    Scores sloped;
    Scores grad_scores;
    dot_rows(&scores, keys, streamed_rows(shared, kFirst, step.stage), t.lane);
    take_turn(t, shared, queries.second, step);
    dot_rows(&grad_scores, values, streamed_rows(shared, kSecond, step.stage), t.lane);
    await_dots<1>(&scores);
    scale_and_mask(scores, p, spans.of_row[0], queries.begin + step.row, t.lane);
    find_weights(scores, sloped, p, shared.log_sum_exp[step.stage], t.lane);
    await_dots<0>(&grad_scores);
    find_score_gradients(grad_scores, sloped, shared.delta[step.stage], t.lane);
    add_weighted_rows(t, &value_sums, &scores, weighted_rows(shared, kSecond, step.stage));
    take_turn(t, shared, queries.first, step);
    add_weighted_rows(t, &key_sums, &grad_scores, weighted_rows(shared, kFirst, step.stage));
  }
  store_sums(t, grad_k, p.grad_k_stride, row, p.keys, key_sums, per_row(p.scale));
  store_sums(t, grad_v, p.grad_v_stride, row, p.keys, value_sums, per_row(1.0F));
}

// Between a lane's registers and its own place in group memory, where its twin in the other wave finds them.
template <bool kStore>
FUNCTION void hand_over(Thread t, GROUP Shared& shared, int row_tile, LOCAL Scores& scores) {
  GROUP float* at = shared.handed + (owner_of(t) * ROW_TILES + row_tile) * TILE_ROWS * STEP + 4 * t.lane;
  UNROLL for (int first = 0; first < kStepTiles * kTileValues; first += 4) {
    LOCAL float* values = scores.tile[first / kTileValues].value + first % kTileValues;
    Chunk chunk = kStore ? empty_chunk() : load_chunk(at + first * WAVE);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (kStore) chunk.word[i] = as_bits(values[i]);
      if (!kStore) values[i] = as_float(chunk.word[i]);
    }
    if (kStore) store_chunk(at + first * WAVE, chunk);
  }
}

// The same with two waves for the same rows, each with one matrix and one result, and so with registers for
// twice as much of them. The first has k, finds P^T and sums dv. The second has v, takes P^T from the first,
// and sums dk. It needs two buffers.
FUNCTION void attention_grad_kv_paired(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q,
                                       DEVICE const bf16* k, DEVICE const bf16* v,
                                       DEVICE const int* key_begin, DEVICE const int* key_end,
                                       DEVICE const float* log_sum_exp, DEVICE const bf16* grad_out,
                                       DEVICE const float* delta, DEVICE bf16* grad_k, DEVICE bf16* grad_v) {
  const int split = t.group_y;
  grad_k += split * p.keys * p.grad_k_stride;
  grad_v += split * p.keys * p.grad_v_stride;
  t = by_head(t, p.kv_heads);
  const int row = t.group_x * kOwnRows + kWaveRows * owner_of(t);
  const bool is_first = same_in_wave(t.wave) < kOwners;
  OwnRows own;
  fetch_own_rows(t, own,
                 head_of(is_first ? k : v, is_first ? p.k_stride : p.v_stride, t.group_y, row, p.keys),
                 shared.spilled[is_first ? 0 : OWNED - 1]);
  const Spans spans = spans_of<true>(t, p, key_begin, key_end, row);
  const Stream queries = stream_of_queries(t, p, q, grad_out, log_sum_exp, delta, spans.of_group, split);
  Pending pending = {};
  Step step = first_step<true>(t, shared, queries, pending);
  hold_own_rows(t, own);

  Sums sums[ROW_TILES];
  UNROLL for (int r = 0; r < ROW_TILES; ++r) clear(sums[r]);
  NO_UNROLL for (; has_step(queries, step); step = step_after<true>(queries, step)) {
    advance<true>(t, shared, queries, step, pending);
    const bool meets = meets_step(spans.of_team, queries.begin + step.row);
    Scores scores[ROW_TILES];
    Scores sloped;
    if (meets) {
      dot_rows(scores, own, streamed_rows(shared, is_first ? int(kFirst) : int(kSecond), step.stage), t.lane);
      await_dots<0>(scores);
    }
    if (meets && is_first) {
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        scale_and_mask(scores[r], p, spans.of_row[r], queries.begin + step.row, t.lane);
        find_weights(scores[r], sloped, p, shared.log_sum_exp[step.stage], t.lane);
        hand_over<true>(t, shared, r, sloped);
      }
    }
    barrier();
    if (!meets) continue;
    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      if (is_first) continue;
      hand_over<false>(t, shared, r, sloped);
      find_score_gradients(scores[r], sloped, shared.delta[step.stage], t.lane);
    }
    add_weighted_rows(t, sums, scores,
                      weighted_rows(shared, is_first ? int(kSecond) : int(kFirst), step.stage));
  }
  UNROLL for (int r = 0; r < ROW_TILES; ++r) {
    store_sums(t, is_first ? grad_v : grad_k, is_first ? p.grad_v_stride : p.grad_k_stride,
               row + TILE_ROWS * r, p.keys, sums[r], per_row(is_first ? 1.0F : p.scale));
  }
}
