#pragma once

// ops::AttentionBackward, in the two kernels that attention.h describes.

#include "backend/gpu/kernels/attention.h"

// rowsum(a * b)
FUNCTION PerRow dot_each_row(Head a, Head b, int lane) {
  PerRow dots = per_row(0.0F);
  NO_UNROLL for (int i = 0; i < kHeadTiles; ++i) {
    const TileC left = load_head_tile(a, i, lane);
    const TileC right = load_head_tile(b, i, lane);
    UNROLL for (int e = 0; e < kTileValues; ++e) dots.of[slot_of(e)] += left.value[e] * right.value[e];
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
  const Spans spans = spans_of<false>(t, p, key_begin, key_end, row);
  const Stream keys = stream_of_keys(t, p, k, v, spans.of_group);
  OwnRows queries;
  OwnRows grads;
  load_own_rows(t, queries, head_of(q, p.q_stride, t.group_y, row, p.queries), shared.spilled[0]);
  load_own_rows(t, grads, head_of(grad_out, p.grad_out_stride, t.group_y, row, p.queries),
                shared.spilled[OWNED - 1]);

  const PerRow deltas =
      dot_each_row(grads.head, head_of(out, p.out_stride, t.group_y, row, p.queries), t.lane);
  store_statistics(t, p, delta, row, deltas);
  PerRow offsets;
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    const int query = smaller(row + row_of(t.lane, slot), p.queries - 1);
    offsets.of[slot] = log_sum_exp[t.group_y * p.statistics_stride + query] * LOG2_E;
  }

  Sums sums;
  clear(sums);
  NO_UNROLL for (int step = 0; step < keys.steps; ++step) {
    advance<false>(t, shared, keys, step);
    const int first_key = keys.begin + step * STEP;
    if (kSkipsSteps != 0 && (row >= p.queries || !meets_step(spans.of_wave, first_key))) continue;
    Scores scores;
    Scores grad_scores;
    dot_rows(scores, queries, shared.streamed[kFirst][step % STAGES], t.lane);
    take_turn<false>(t, shared, keys, keys.second, step);
    dot_rows(grad_scores, grads, shared.streamed[kSecond][step % STAGES], t.lane);
    scale_and_mask(scores, p, spans, first_key, t.lane);
    UNROLL for (int j = 0; j < kStepTiles; ++j) {
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        const float exponent = scores.tile[j].value[e];
        const float weight = through_cap(p, power_of_two(exponent - offsets.of[slot_of(e)]), exponent);
        grad_scores.tile[j].value[e] = weight * (grad_scores.tile[j].value[e] - deltas.of[slot_of(e)]);
      }
    }
    take_turn<false>(t, shared, keys, keys.first, step);
    add_weighted_rows(t, sums, grad_scores, shared.streamed[kFirst][step % STAGES]);
  }
  store_sums(t, grad_q, p.grad_q_stride, row, p.queries, sums, per_row(p.scale));
}

// dv = P^T dout and dk = scale * dS^T q, summed over the query heads that share the KV head. With
// RESULTS_APART, a group sums two parts of one result rather than a part of each, so that half of the groups
// need no dS.
// Constants, such as: RESULTS_APART=1
FUNCTION void attention_grad_kv(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* q,
                                DEVICE const bf16* k, DEVICE const bf16* v, DEVICE const int* key_begin,
                                DEVICE const int* key_end, DEVICE const float* log_sum_exp,
                                DEVICE const bf16* grad_out, DEVICE const float* delta, DEVICE bf16* grad_k,
                                DEVICE bf16* grad_v) {
  t = by_head(t, p.kv_heads);
  const int row = t.group_x * kOwnRows + 16 * t.wave;
  const Spans spans = spans_of<true>(t, p, key_begin, key_end, row);
  const int head = t.group_y * p.heads_per_kv_head;
  const int begin = spans.of_group.begin / 4 * 4;  // the statistics move four at a time
  const int end = larger(begin, spans.of_group.end);
  const Stream queries = {head_of(q, p.q_stride, head, begin, end),
                          head_of(grad_out, p.grad_out_stride, head, begin, end),
                          log_sum_exp + head * p.statistics_stride + begin,
                          delta + head * p.statistics_stride + begin,
                          p.statistics_stride,
                          begin,
                          ceil_div(end - begin, STEP),
                          p.heads_per_kv_head};
  OwnRows keys;
  OwnRows values;
  load_own_rows(t, keys, head_of(k, p.k_stride, t.group_y, row, p.keys), shared.spilled[0]);
  load_own_rows(t, values, head_of(v, p.v_stride, t.group_y, row, p.keys), shared.spilled[OWNED - 1]);

  const int pairs = ceil_div(HEAD_SIZE, 32 * OUT_TILES);
  const bool has_keys = RESULTS_APART == 0 || t.group_z < pairs;
  const bool has_values = RESULTS_APART == 0 || t.group_z >= pairs;
  Thread key_part = t;
  Thread value_part = t;
  if (RESULTS_APART != 0) key_part.group_z = t.group_z % pairs * 2;
  if (RESULTS_APART != 0) value_part.group_z = key_part.group_z + 1;

  Sums key_sums;
  Sums value_sums;
  clear(key_sums);
  clear(value_sums);
  NO_UNROLL for (int step = 0; step < queries.steps * queries.heads; ++step) {
    advance<true>(t, shared, queries, step);
    const int stage = step % STAGES;
    const int first_query = begin + step % queries.steps * STEP;
    if (kSkipsSteps != 0 && !meets_step(spans.of_wave, first_query)) continue;
    Scores scores;
    Scores grad_scores = {};
    dot_rows(scores, keys, shared.streamed[kFirst][stage], t.lane);
    take_turn<true>(t, shared, queries, queries.second, step);
    if (has_keys) dot_rows(grad_scores, values, shared.streamed[kSecond][stage], t.lane);
    scale_and_mask(scores, p, spans, first_query, t.lane);
    UNROLL for (int j = 0; j < kStepTiles; ++j) {
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        const int query = 16 * j + column_of(t.lane, e);
        const float exponent = scores.tile[j].value[e];
        const float weight = power_of_two(exponent - shared.log_sum_exp[stage][query] * LOG2_E);
        scores.tile[j].value[e] = weight;
        grad_scores.tile[j].value[e] =
            through_cap(p, weight, exponent) * (grad_scores.tile[j].value[e] - shared.delta[stage][query]);
        if (!has_values) scores.tile[j].value[e] = grad_scores.tile[j].value[e];
      }
    }
    GROUP const bf16* weighted = shared.streamed[has_values ? int(kSecond) : int(kFirst)][stage];
    add_weighted_rows(value_part, value_sums, scores, weighted);
    take_turn<true>(t, shared, queries, queries.first, step);
    if (RESULTS_APART != 0) add_weighted_rows(key_part, key_sums, scores, weighted);
    if (RESULTS_APART == 0) add_weighted_rows(t, key_sums, grad_scores, shared.streamed[kFirst][stage]);
  }
  store_sums(key_part, has_keys ? grad_k : grad_v, has_keys ? p.grad_k_stride : p.grad_v_stride, row, p.keys,
             key_sums, per_row(has_keys ? p.scale : 1.0F));
  store_sums(value_part, has_values ? grad_v : grad_k, has_values ? p.grad_v_stride : p.grad_k_stride, row,
             p.keys, value_sums, per_row(has_values ? 1.0F : p.scale));
}
