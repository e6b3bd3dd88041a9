#pragma once

// The last kernel of ops::DeltaRuleBackward, which finds the gradients of q, k and the gates from what the
// scans have kept. A group takes one chunk of one key head, and sums over all its value heads, a slab of
// values at a time. Each wave has 16 columns of dq and dk, and the first six a tile of dP or of dA too.

#include "backend/gpu/kernels/delta_chunks.h"

enum { kGradientWaves = kLargestDeltaHead / 16 };

#ifdef ON_GPU

enum { kSlabValues = kChunkTokens, kSlabStride = kSlabValues + kPad };

struct alignas(16) Slab {
  bf16 state[kSlabValues * kKeyStride], grad_state[kSlabValues * kKeyStride];  // in the end, q and k
  bf16 updates[kChunkTokens * kSlabStride];
  bf16 grads[2][kChunkTokens * kSlabStride];  // of the result and of v
};

struct alignas(16) GradientShared {
  Slab slab[STAGES];
  bf16 pairs[2][kChunkTokens * kPairStride];    // from dP and from dA, [earlier token, later token]
  float dots[2][kGradientWaves][kChunkTokens];  // each wave's share of two sums for each token
  float own[kChunkTokens];                      // U . dv
  float carried[kGradientWaves];                // S . dS
};

// The group's chunk. Matrices with a row for each token start at its first.
struct ChunkTask {
  DEVICE const bf16* q;
  DEVICE const bf16* k;
  DEVICE const bf16* grad_out;
  DEVICE const bf16* grad_qkv;
  DEVICE const bf16* states;
  DEVICE const bf16* grad_states;
  DEVICE const bf16* updates;
  int key_head, chunk, tokens, slabs;
};

// [the chunk's tokens, the wave's 16 columns]
struct KeyColumns {
  TileC tile[kTokenTiles];
};

// One value head's sums over its values.
struct HeadSums {
  KeyColumns query_read, key_read, key_write;  // dout S, dv S and U dS
  TileC pairs;                                 // U dout^T or U dv^T
  float carried;
};

// Over the value heads. The gradients are those of the normalised heads, times their norms.
struct Totals {
  KeyColumns grad_q, grad_k;
  TileC pairs;
};

FUNCTION void clear(LOCAL KeyColumns& columns) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) columns.tile[j] = zero_tile();
}

FUNCTION bool has_columns(Thread t) { return t.wave < kKeyTiles; }
FUNCTION bool has_pairs(Thread t) { return t.wave < 2 * kPairTiles; }
FUNCTION int side_of(Thread t) { return t.wave / kPairTiles; }  // 0 for P, 1 for A
FUNCTION int first_earlier(Thread t) { return 16 * earlier_tile(t.wave % kPairTiles); }
FUNCTION int first_later(Thread t) { return 16 * later_tile(t.wave % kPairTiles); }

FUNCTION void fetch_slab(Thread t, DeltaParams p, GROUP Slab& to, LOCAL const ChunkTask& task, int step) {
  const int member = step / task.slabs;
  const int first = (step - member * task.slabs) * kSlabValues;
  const int values = p.heads.value_size - first;
  const int head = value_head_of(p.heads, task.key_head, member);
  const long item = item_of(p, task.key_head, member, task.chunk);
  NO_UNROLL for (int vec = t.index; vec < kSlabValues * 2 * kKeyTiles; vec += THREADS) {
    const int value = vec % kSlabValues;
    const int key = vec / kSlabValues * 8;
    const int count = value < values && key < KEY_SIZE ? 8 : 0;
    const long at = count > 0 ? kept_state_at(p, item, first + value, key) : 0;
    copy_async(to.state + value * kKeyStride + key, task.states + at, count);
    copy_async(to.grad_state + value * kKeyStride + key, task.grad_states + at, count);
  }
  copy_vecs<kChunkTokens, kSlabValues>(t, to.updates, task.updates + updates_at(p, item) + first,
                                       p.heads.value_size, task.tokens, values);
  copy_vecs<kChunkTokens, kSlabValues>(t, to.grads[0], task.grad_out + head * p.heads.value_size + first,
                                       p.out_stride, task.tokens, values);
  copy_vecs<kChunkTokens, kSlabValues>(t, to.grads[1], task.grad_qkv + value_column(p.heads, head) + first,
                                       p.grad_qkv_stride, task.tokens, values);
  commit_copies();
}

FUNCTION void add_slab(Thread t, GROUP const Slab& slab, LOCAL HeadSums& sums) {
  NO_UNROLL for (int value = 0; value < kSlabValues; value += 16) {
    if (has_columns(t)) {
      const TileB state = load_b_kn(slab.state + value * kKeyStride + 16 * t.wave, kKeyStride, t.lane);
      UNROLL for (int j = 0; j < kTokenTiles; ++j) {
        const int at = 16 * j * kSlabStride + value;
        multiply_add(sums.query_read.tile[j], load_a_mk(slab.grads[0] + at, kSlabStride, t.lane), state);
        multiply_add(sums.key_read.tile[j], load_a_mk(slab.grads[1] + at, kSlabStride, t.lane), state);
      }
      const TileB grad = load_b_kn(slab.grad_state + value * kKeyStride + 16 * t.wave, kKeyStride, t.lane);
      UNROLL for (int j = 0; j < kTokenTiles; ++j) {
        multiply_add(sums.key_write.tile[j],
                     load_a_mk(slab.updates + 16 * j * kSlabStride + value, kSlabStride, t.lane), grad);
      }
    }
    if (has_pairs(t)) {
      multiply_add(
          sums.pairs, load_a_mk(slab.updates + first_earlier(t) * kSlabStride + value, kSlabStride, t.lane),
          load_b_nk(slab.grads[side_of(t)] + first_later(t) * kSlabStride + value, kSlabStride, t.lane));
    }
  }
  NO_UNROLL for (int vec = t.index; vec < kSlabValues * 2 * kKeyTiles; vec += THREADS) {
    const int at = vec % kSlabValues * kKeyStride + vec / kSlabValues * 8;
    sums.carried += dot_vecs(to_vec(load_chunk(slab.state + at)), to_vec(load_chunk(slab.grad_state + at)));
  }
}

FUNCTION void put_pairs(Thread t, GROUP GradientShared& shared, LOCAL const TileC& pairs) {
  UNROLL for (int e = 0; e < kTileValues; e += 2) {
    GROUP bf16* at = shared.pairs[side_of(t)] +
                     (first_earlier(t) + row_of(t.lane, slot_of(e))) * kPairStride + first_later(t) +
                     column_of(t.lane, e);
    *reinterpret_cast<GROUP unsigned*>(at) = pack_bf16(pairs.value[e], pairs.value[e + 1]);
  }
}

// Adds a head's dP or dA to the total, and puts what each pair of tokens gives the decays between them.
FUNCTION void finish_pairs(Thread t, GROUP GradientShared& shared, DEVICE const bf16* matrices,
                           LOCAL const TileC& sums, LOCAL TileC& total) {
  const bool is_overlap = side_of(t) == 1;
  matrices += first_earlier(t) * kChunkTokens + first_later(t);
  const TileC decays = load_tile<true>(matrices + kDecayMatrix * kChunkPairs, kChunkTokens, 16, 16, t.lane);
  TileC terms =
      load_tile<true>(matrices + (kScoreMatrix + side_of(t)) * kChunkPairs, kChunkTokens, 16, 16, t.lane);
  UNROLL for (int e = 0; e < kTileValues; ++e) {
    const int earlier = first_earlier(t) + row_of(t.lane, slot_of(e));
    const bool is_own = is_overlap && earlier == first_later(t) + column_of(t.lane, e);
    if (is_own) shared.own[earlier] = sums.value[e];
    const float grad = is_own ? 0.0F : is_overlap ? -sums.value[e] : sums.value[e];
    total.value[e] += grad * decays.value[e];
    terms.value[e] *= grad;
  }
  put_pairs(t, shared, terms);
}

FUNCTION TileC load_columns(Thread t, DeltaParams p, LOCAL const ChunkTask& task, DEVICE const bf16* heads,
                            int tile) {
  return load_tile<true>(heads + 16 * tile * p.qkv_stride + 16 * t.wave, p.qkv_stride,
                         task.tokens - 16 * tile, KEY_SIZE % 16 == 0 ? 16 : KEY_SIZE - 16 * t.wave, t.lane);
}

// Puts the sum of each row of a tile.
FUNCTION void put_row_sums(Thread t, GROUP float* to, LOCAL const TileC& terms) {
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    float sum = 0.0F;
    UNROLL for (int e = 0; e < kTileValues; ++e) sum += slot_of(e) == slot ? terms.value[e] : 0.0F;
    sum = row_sum(sum);
    if (column_of(t.lane, 0) == 0) to[row_of(t.lane, slot)] = sum;
  }
}

// Adds what goes through a head's states to the totals, and puts what each token's reading gives the decays
// up to it, and its writing those after it.
FUNCTION void finish_columns(Thread t, DeltaParams p, GROUP GradientShared& shared,
                             LOCAL const ChunkTask& task, DEVICE const float* factors,
                             LOCAL const HeadSums& sums, LOCAL Totals& totals) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    TileC reads = load_columns(t, p, task, task.q, j);
    TileC writes = load_columns(t, p, task, task.k, j);
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      DEVICE const float* of_token = factors + 16 * j + row_of(t.lane, slot_of(e));
      const float query_read = of_token[kQueryReads * kChunkTokens] * sums.query_read.tile[j].value[e];
      const float key_read = -of_token[kKeyReads * kChunkTokens] * sums.key_read.tile[j].value[e];
      const float key_write = of_token[kKeyWrites * kChunkTokens] * sums.key_write.tile[j].value[e];
      totals.grad_q.tile[j].value[e] += query_read;
      totals.grad_k.tile[j].value[e] += key_read + key_write;
      reads.value[e] = reads.value[e] * query_read + writes.value[e] * key_read;
      writes.value[e] *= key_write;
    }
    put_row_sums(t, shared.dots[0][t.wave] + 16 * j, reads);
    put_row_sums(t, shared.dots[1][t.wave] + 16 * j, writes);
  }
}

FUNCTION float sum_of_shares(GROUP const GradientShared& shared, int which, int token) {
  float sum = 0.0F;
  UNROLL for (int wave = 0; wave < kKeyTiles; ++wave) sum += shared.dots[which][wave][token];
  return sum;
}

// The gradient of the logarithm of the lane's token's decay: the sum of all that crosses it. One wave calls
// it.
FUNCTION float grad_of_log_decay(Thread t, GROUP const GradientShared& shared, float survival) {
  const int own = t.lane % kChunkTokens;
  float later = sum_of_shares(shared, 0, own);
  float earlier = sum_of_shares(shared, 1, own);
  NO_UNROLL for (int other = 0; other < kChunkTokens; ++other) {
    const int at = smaller(own, other) * kPairStride + larger(own, other);
    const float pair = low_half(shared.pairs[0][at]) + low_half(shared.pairs[1][at]);
    later += other == own ? 0.0F : other < own ? pair : -pair;
  }
  float grad = later;
  UNROLL for (int mask = 1; mask < kChunkTokens; mask *= 2) {
    const float other_later = shuffle_xor(later, mask);
    const float other_earlier = shuffle_xor(earlier, mask);
    grad += (own & mask) == 0 ? other_later : other_earlier;
    later += other_later;
    earlier += other_earlier;
  }
  UNROLL for (int wave = 0; wave < kGradientWaves; ++wave) grad += survival * shared.carried[wave];
  return grad;
}

// Adds what goes between the chunk's own tokens.
FUNCTION void add_pairs(Thread t, GROUP const GradientShared& shared, LOCAL Totals& totals) {
  GROUP const bf16* q = shared.slab[0].state + 16 * t.wave;
  GROUP const bf16* k = shared.slab[0].grad_state + 16 * t.wave;
  UNROLL for (int tile = 0; tile < kPairTiles; ++tile) {
    const int earlier = earlier_tile(tile);
    const int later = later_tile(tile);
    GROUP const bf16* scores = shared.pairs[0] + 16 * (earlier * kPairStride + later);
    GROUP const bf16* overlaps = shared.pairs[1] + 16 * (earlier * kPairStride + later);
    const TileB earlier_keys = load_b_kn(k + 16 * earlier * kKeyStride, kKeyStride, t.lane);
    multiply_add(totals.grad_q.tile[later], load_a_km(scores, kPairStride, t.lane), earlier_keys);
    multiply_add(totals.grad_k.tile[later], load_a_km(overlaps, kPairStride, t.lane), earlier_keys);
    multiply_add(totals.grad_k.tile[earlier], load_a_mk(scores, kPairStride, t.lane),
                 load_b_kn(q + 16 * later * kKeyStride, kKeyStride, t.lane));
    multiply_add(totals.grad_k.tile[earlier], load_a_mk(overlaps, kPairStride, t.lane),
                 load_b_kn(k + 16 * later * kKeyStride, kKeyStride, t.lane));
  }
}

FUNCTION float head_value(Thread t, GROUP const bf16* heads, int tile, int e) {
  return low_half(
      heads[(16 * tile + row_of(t.lane, slot_of(e))) * kKeyStride + 16 * t.wave + column_of(t.lane, e)]);
}

FUNCTION void put_dots(Thread t, GROUP float* to, GROUP const bf16* heads, LOCAL const KeyColumns& grad) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    TileC terms = grad.tile[j];
    UNROLL for (int e = 0; e < kTileValues; ++e) terms.value[e] *= head_value(t, heads, j, e);
    put_row_sums(t, to + 16 * j, terms);
  }
}

// The L2 norm's backward step takes out what lies along the head. `side` is 0 for q and 1 for k.
FUNCTION void store_through_norm(Thread t, DeltaParams p, GROUP const GradientShared& shared, int side,
                                 int tokens, DEVICE const float* factors, LOCAL const KeyColumns& grad,
                                 DEVICE bf16* to) {
  GROUP const bf16* heads = side == 0 ? shared.slab[0].state : shared.slab[0].grad_state;
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    TileC result = grad.tile[j];
    UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
      const int token = 16 * j + row_of(t.lane, slot);
      const float norm = factors[(kQueryNorms + side) * kChunkTokens + token];
      const float along = sum_of_shares(shared, side, token) * norm * norm * (side == 0 ? KEY_SIZE : 1);
      UNROLL for (int e = 0; e < kTileValues; ++e) {
        if (slot_of(e) == slot) result.value[e] -= along * head_value(t, heads, j, e);
      }
    }
    store_tile<true>(to + 16 * j * p.grad_qkv_stride + 16 * t.wave, p.grad_qkv_stride, tokens - 16 * j,
                     KEY_SIZE - 16 * t.wave, t.lane, result);
  }
}

FUNCTION void store_totals(Thread t, DeltaParams p, GROUP GradientShared& shared, LOCAL const ChunkTask& task,
                           DEVICE const bf16* qkv, DEVICE const float* factors, LOCAL Totals& totals,
                           DEVICE bf16* grad_qkv) {
  barrier();
  copy_queries_and_keys(t, p, shared.slab[0].state, shared.slab[0].grad_state, qkv, task.key_head,
                        task.chunk);
  commit_copies();
  if (has_pairs(t)) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      totals.pairs.value[e] *=
          factors[kKeyNorms * kChunkTokens + first_earlier(t) + row_of(t.lane, slot_of(e))] *
          factors[(kQueryNorms + side_of(t)) * kChunkTokens + first_later(t) + column_of(t.lane, e)];
    }
    put_pairs(t, shared, totals.pairs);
  }
  wait_for_copies<0>();
  barrier();
  if (has_columns(t)) {
    add_pairs(t, shared, totals);
    put_dots(t, shared.dots[0][t.wave], shared.slab[0].state, totals.grad_q);
    put_dots(t, shared.dots[1][t.wave], shared.slab[0].grad_state, totals.grad_k);
  }
  barrier();
  if (!has_columns(t)) return;
  store_through_norm(t, p, shared, 0, task.tokens, factors, totals.grad_q,
                     grad_qkv + query_column(p.heads, task.key_head));
  store_through_norm(t, p, shared, 1, task.tokens, factors, totals.grad_k,
                     grad_qkv + key_column(p.heads, task.key_head));
}

FUNCTION void delta_gradients(Thread t, DeltaParams p, GROUP GradientShared& shared, DEVICE const bf16* qkv,
                              DEVICE const bf16* b, DEVICE const bf16* a, DEVICE const float* a_log,
                              DEVICE const float* dt_bias, DEVICE const int* positions,
                              DEVICE const bf16* matrices, DEVICE const float* factors,
                              DEVICE const bf16* states, DEVICE const bf16* grad_states,
                              DEVICE const bf16* updates, DEVICE const bf16* grad_out, DEVICE bf16* grad_qkv,
                              DEVICE bf16* grad_b, DEVICE bf16* grad_a) {
  const int key_head = p.first_key_head + t.group_x % p.key_heads;
  const int chunk = t.group_x / p.key_heads;
  const int first_token = chunk * kChunkTokens;
  grad_qkv += first_token * p.grad_qkv_stride;
  const ChunkTask task = {qkv + first_token * p.qkv_stride + query_column(p.heads, key_head),
                          qkv + first_token * p.qkv_stride + key_column(p.heads, key_head),
                          grad_out + first_token * p.out_stride,
                          grad_qkv,
                          states,
                          grad_states,
                          updates,
                          key_head,
                          chunk,
                          tokens_from(p, chunk),
                          ceil_div(p.heads.value_size, kSlabValues)};
  Totals totals;
  clear(totals.grad_q);
  clear(totals.grad_k);
  totals.pairs = zero_tile();
  NO_UNROLL for (int member = 0; member < p.heads.group; ++member) {
    HeadSums sums;
    clear(sums.query_read);
    clear(sums.key_read);
    clear(sums.key_write);
    sums.pairs = zero_tile();
    sums.carried = 0.0F;
    NO_UNROLL for (int step = member * task.slabs; step < (member + 1) * task.slabs; ++step) {
      if (STAGES == 1 || step == 0) fetch_slab(t, p, shared.slab[0], task, step);
      wait_for_copies<0>();
      barrier();
      if (STAGES == 2 && step + 1 < p.heads.group * task.slabs)
        fetch_slab(t, p, shared.slab[(step + 1) % STAGES], task, step + 1);
      add_slab(t, shared.slab[step % STAGES], sums);
      if (STAGES == 1) barrier();
    }

    const long item = item_of(p, key_head, member, chunk);
    if (has_columns(t)) finish_columns(t, p, shared, task, factors + factors_at(item, 0), sums, totals);
    if (has_pairs(t)) finish_pairs(t, shared, matrices + matrix_at(p, item, 0), sums.pairs, totals.pairs);
    UNROLL for (int mask = 1; mask < WAVE; mask *= 2) sums.carried += shuffle_xor(sums.carried, mask);
    if (t.lane == 0) shared.carried[t.wave] = sums.carried;
    barrier();
    if (t.wave != kGradientWaves - 1) continue;
    const float of_log_decay =
        grad_of_log_decay(t, shared, factors[factors_at(item, kSurvival) + kChunkTokens - 1]);
    if (t.lane >= smaller(kChunkTokens, task.tokens)) continue;
    const int token = first_token + t.lane;
    const int head = value_head_of(p.heads, key_head, member);
    const float slope =
        -exponential(a_log[head]) * logistic(load_one(a + token * p.heads.a_stride + head) + dt_bias[head]);
    store_one(grad_a + token * p.grad_a_stride + head, positions[token] == 0 ? 0.0F : slope * of_log_decay);
    // U and dv each have beta as a factor, and (1 - beta) / beta is exp(-b).
    store_one(
        grad_b + token * p.grad_b_stride + head,
        shared.own[t.lane] * exponential(-maximum(load_one(b + token * p.heads.b_stride + head), LOWEST_B)));
  }
  store_totals(t, p, shared, task, qkv, factors + factors_at(item_of(p, key_head, 0, chunk), 0), totals,
               grad_qkv);
}

#endif
