#pragma once

// The delta rule's scans over chunks. Values do not mix, so each wave keeps 16 rows of a head's S, or of its
// gradient, in registers. All its other tiles are [16 values, 16 tokens].
//
//   kernel                 carries   reads    writes
//   delta_scan             S         v        out
//   delta_scan_again       S         v        U, and S before each chunk
//   delta_scan_backward    dS        dout     dv, and dS after each chunk

#include "backend/gpu/kernels/delta_chunks.h"

#ifdef ON_GPU

enum { kScanValues = 16 * kWaves, kValueStride = kScanValues + kPad };

struct alignas(16) ScanStage {
  bf16 q[kChunkTokens * kKeyStride], k[kChunkTokens * kKeyStride];
  bf16 values[kChunkTokens * kValueStride];  // what the kernel reads, and then what it writes
  bf16 solve[kChunkTokens * kPairStride], scores[kChunkTokens * kPairStride];
  float factors[kSurvival + 1][kChunkTokens];
};

struct ScanShared {
  ScanStage stage[STAGES];
};

struct State {
  TileC tile[kKeyTiles];
};

struct ByToken {
  TileC tile[kTokenTiles];
};

// A group's work. Its part of the tokens begins and ends where sequences do, often within a chunk.
struct Scan {
  DEVICE const bf16* qkv;
  DEVICE const bf16* matrices;
  DEVICE const float* factors;
  DEVICE const bf16* values;  // what the kernel reads, from the group's first column
  long values_stride;
  long first_item;
  int key_head, value_head;
  int first_value, wave_value;  // within the head
  int begin, end;
};

FUNCTION int start_of_part(DeltaParams p, DEVICE const int* positions, int part) {
  if (part == 0 || part == p.parts) return part == 0 ? 0 : p.tokens;
  const int token = int(long(p.tokens) * part / p.parts);
  return larger(0, token - positions[token]);
}

FUNCTION Scan scan_of(Thread t, DeltaParams p, DEVICE const bf16* qkv, DEVICE const int* positions,
                      DEVICE const bf16* matrices, DEVICE const float* factors) {
  const int blocks = ceil_div(p.heads.value_size, kScanValues);
  const int head = t.group_x / blocks % (p.key_heads * p.heads.group);
  const int part = t.group_x / blocks / (p.key_heads * p.heads.group);
  Scan scan;
  scan.qkv = qkv;
  scan.matrices = matrices;
  scan.factors = factors;
  scan.key_head = p.first_key_head + head / p.heads.group;
  scan.value_head = value_head_of(p.heads, scan.key_head, head % p.heads.group);
  scan.first_item = item_of(p, scan.key_head, head % p.heads.group, 0);
  scan.first_value = t.group_x % blocks * kScanValues;
  scan.wave_value = scan.first_value + 16 * t.wave;
  scan.values = qkv + value_column(p.heads, scan.value_head) + scan.first_value;
  scan.values_stride = p.qkv_stride;
  scan.begin = start_of_part(p, positions, part);
  scan.end = start_of_part(p, positions, part + 1);
  return scan;
}

FUNCTION void fetch_chunk(Thread t, DeltaParams p, GROUP ScanStage& to, LOCAL const Scan& scan, int chunk) {
  const long item = scan.first_item + chunk;
  copy_queries_and_keys(t, p, to.q, to.k, scan.qkv, scan.key_head, chunk);
  copy_vecs<kChunkTokens, kScanValues>(t, to.values, scan.values + chunk * kChunkTokens * scan.values_stride,
                                       scan.values_stride, tokens_from(p, chunk),
                                       p.heads.value_size - scan.first_value);
  copy_vecs<kChunkTokens, kChunkTokens>(t, to.solve, scan.matrices + matrix_at(p, item, kSolveMatrix),
                                        kChunkTokens, kChunkTokens, kChunkTokens);
  copy_vecs<kChunkTokens, kChunkTokens>(t, to.scores, scan.matrices + matrix_at(p, item, kScoreMatrix),
                                        kChunkTokens, kChunkTokens, kChunkTokens);
  enum { kHalves = 2 * (kSurvival + 1) * kChunkTokens };
  copy_vecs<1, kHalves>(t, reinterpret_cast<GROUP bf16*>(to.factors[0]),
                        reinterpret_cast<DEVICE const bf16*>(scan.factors + factors_at(item, 0)), 0, 1,
                        kHalves);
  commit_copies();
}

// Returns once `chunk` is in group memory, with `next` on its way if there is room and it is not negative.
FUNCTION void advance(Thread t, DeltaParams p, GROUP ScanShared& shared, LOCAL const Scan& scan, int chunk,
                      bool is_first, int next) {
  if (STAGES == 1) barrier();
  if (STAGES == 1 || is_first) fetch_chunk(t, p, shared.stage[chunk % STAGES], scan, chunk);
  wait_for_copies<0>();
  barrier();
  if (STAGES == 2 && next >= 0) fetch_chunk(t, p, shared.stage[next % STAGES], scan, next);
}

FUNCTION int place_in_stage(Thread t, int tile, int e) {
  return (16 * tile + column_of(t.lane, e)) * kValueStride + 16 * t.wave + row_of(t.lane, slot_of(e));
}

FUNCTION ByToken take_values(Thread t, GROUP const ScanStage& stage) {
  ByToken values;
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) values.tile[j].value[e] =
        low_half(stage.values[place_in_stage(t, j, e)]);
  }
  return values;
}

FUNCTION void put_values(Thread t, GROUP ScanStage& stage, LOCAL const ByToken& values) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      stage.values[place_in_stage(t, j, e)] = bf16(pack_bf16(values.tile[j].value[e], 0.0F));
    }
  }
}

// The whole group writes what its waves have put.
FUNCTION void store_values(Thread t, GROUP const ScanStage& stage, DEVICE bf16* to, long stride, int rows,
                           int cols) {
  barrier();
  UNROLL for (int first = 0; first < kChunkTokens * kScanValues / 8; first += THREADS) {
    const int row = (first + t.index) / (kScanValues / 8);
    const int col = t.index % (kScanValues / 8) * 8;
    if (row < rows && col < cols)
      store_chunk(to + row * stride + col, load_chunk(stage.values + row * kValueStride + col));
  }
}

FUNCTION ByToken no_values() {
  ByToken zeros;
  UNROLL for (int j = 0; j < kTokenTiles; ++j) zeros.tile[j] = zero_tile();
  return zeros;
}

FUNCTION ByToken scaled(ByToken values, GROUP const float* factors, float sign, int lane) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) values.tile[j].value[e] *=
        sign * factors[16 * j + column_of(lane, e)];
  }
  return values;
}

// `kept` is at the wave's first value and the tile's first key.
FUNCTION void keep_tile(LOCAL const TileC& tile, int keys, DEVICE bf16* kept, int lane) {
  UNROLL for (int e = 0; e < kTileValues; e += 2) {
    if (keys < 16 && column_of(lane, e) >= keys) continue;
    DEVICE bf16* at = kept + within_kept_rows(row_of(lane, slot_of(e)), column_of(lane, e));
    *reinterpret_cast<DEVICE unsigned*>(at) = pack_bf16(tile.value[e], tile.value[e + 1]);
  }
}

struct Reads {
  ByToken by_keys, by_queries;
};

// S k^T and, with kQueries, S q^T. It also writes S to `kept`, unless that is null. All that needs a rounded
// tile is done at once, or the rounded state would fill the registers.
template <bool kQueries>
FUNCTION Reads read_state(LOCAL const State& state, GROUP const ScanStage& stage, DEVICE bf16* kept,
                          int lane) {
  Reads reads = {no_values(), no_values()};
  UNROLL for (int i = 0; i < kKeyTiles; ++i) {
    if (kept != nullptr)
      keep_tile(state.tile[i], KEY_SIZE - 16 * i, kept + within_kept_rows(0, 16 * i), lane);
    const TileA left = to_operand(state.tile[i], lane);
    UNROLL for (int j = 0; j < kTokenTiles; ++j) {
      const int at = 16 * (j * kKeyStride + i);
      multiply_add(reads.by_keys.tile[j], left, load_b_nk(stage.k + at, kKeyStride, lane));
      if (kQueries) multiply_add(reads.by_queries.tile[j], left, load_b_nk(stage.q + at, kKeyStride, lane));
    }
  }
  return reads;
}

// S += values heads
FUNCTION void write_state(LOCAL State& state, LOCAL const ByToken& values, GROUP const bf16* heads,
                          int lane) {
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    const TileA left = to_operand(values.tile[j], lane);
    UNROLL for (int i = 0; i < kKeyTiles; ++i) {
      multiply_add(state.tile[i], left, load_b_kn(heads + 16 * j * kKeyStride + 16 * i, kKeyStride, lane));
    }
  }
}

FUNCTION void decay_state(LOCAL State& state, GROUP const ScanStage& stage) {
  const float survival = stage.factors[kSurvival][kChunkTokens - 1];
  UNROLL for (int i = 0; i < kKeyTiles; ++i) {
    UNROLL for (int e = 0; e < kTileValues; ++e) state.tile[i].value[e] *= survival;
  }
}

// Adds to `sums` what one of a chunk's matrices makes of `values`: from earlier tokens to later ones or, with
// kBackward, the other way.
template <bool kBackward>
FUNCTION ByToken add_mixed(ByToken sums, LOCAL const ByToken& values, GROUP const bf16* matrix, int lane) {
  UNROLL for (int from = 0; from < kTokenTiles; ++from) {
    const TileA left = to_operand(values.tile[from], lane);
    UNROLL for (int to = 0; to < kTokenTiles; ++to) {
      if (kBackward && to <= from)
        multiply_add(sums.tile[to], left,
                     load_b_nk(matrix + 16 * (to * kPairStride + from), kPairStride, lane));
      if (!kBackward && to >= from)
        multiply_add(sums.tile[to], left,
                     load_b_kn(matrix + 16 * (from * kPairStride + to), kPairStride, lane));
    }
  }
  return sums;
}

FUNCTION void clear(LOCAL State& state) {
  UNROLL for (int i = 0; i < kKeyTiles; ++i) state.tile[i] = zero_tile();
}

// Between the registers and the op's state.
template <bool kStore>
FUNCTION void move_state(Thread t, DeltaParams p, LOCAL const Scan& scan, LOCAL State& state,
                         DEVICE float* all) {
  UNROLL for (int e = 0; e < kTileValues; ++e) {
    const int value = scan.wave_value + row_of(t.lane, slot_of(e));
    DEVICE float* at = all + (scan.value_head * p.heads.value_size + value) * KEY_SIZE + column_of(t.lane, e);
    UNROLL for (int i = 0; i < kKeyTiles; ++i) {
      if (value >= p.heads.value_size || 16 * i + column_of(t.lane, e) >= KEY_SIZE) continue;
      if (kStore) at[16 * i] = state.tile[i].value[e];
      if (!kStore) state.tile[i].value[e] = at[16 * i];
    }
  }
}

// Takes S through a chunk, and puts the results or, with kAgain, U.
template <bool kAgain>
FUNCTION void scan_chunk(Thread t, GROUP ScanStage& stage, LOCAL State& state, DEVICE bf16* kept) {
  const Reads reads = read_state<!kAgain>(state, stage, kept, t.lane);
  ByToken errors = scaled(reads.by_keys, stage.factors[kKeyReads], -1.0F, t.lane);
  const ByToken values = take_values(t, stage);
  UNROLL for (int j = 0; j < kTokenTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; ++e) errors.tile[j].value[e] += values.tile[j].value[e];
  }
  const ByToken updates = add_mixed<false>(no_values(), errors, stage.solve, t.lane);
  if (kAgain) {
    put_values(t, stage, updates);
  } else {
    const ByToken read = scaled(reads.by_queries, stage.factors[kQueryReads], 1.0F, t.lane);
    put_values(t, stage, add_mixed<false>(read, updates, stage.scores, t.lane));
  }
  decay_state(state, stage);
  write_state(state, scaled(updates, stage.factors[kKeyWrites], 1.0F, t.lane), stage.k, t.lane);
}

// A chunk belongs to the part that has its first token, since that one knows S before it. The next part goes
// through it too, from zero, which gives the right S after it.
template <bool kAgain>
FUNCTION void scan_forward(Thread t, DeltaParams p, GROUP ScanShared& shared, LOCAL const Scan& scan,
                           LOCAL State& state, DEVICE bf16* states, DEVICE bf16* to, long stride) {
  const int first = scan.begin / kChunkTokens;
  const int first_own = ceil_div(scan.begin, kChunkTokens);
  const int end = ceil_div(scan.end, kChunkTokens);
  if (first_own >= end) return;
  NO_UNROLL for (int chunk = first; chunk < end; ++chunk) {
    advance(t, p, shared, scan, chunk, chunk == first, chunk + 1 < end ? chunk + 1 : -1);
    DEVICE bf16* kept = nullptr;
    if (kAgain && chunk >= first_own)
      kept = states + kept_state_at(p, scan.first_item + chunk, scan.wave_value, 0);
    if (scan.wave_value < p.heads.value_size)
      scan_chunk<kAgain>(t, shared.stage[chunk % STAGES], state, kept);
    if (chunk < first_own) continue;
    store_values(t, shared.stage[chunk % STAGES], to + chunk * kChunkTokens * stride + scan.first_value,
                 stride, tokens_from(p, chunk), p.heads.value_size - scan.first_value);
  }
}

FUNCTION void delta_scan(Thread t, DeltaParams p, GROUP ScanShared& shared, DEVICE const bf16* qkv,
                         DEVICE const int* positions, DEVICE const bf16* matrices,
                         DEVICE const float* factors, DEVICE float* carried, DEVICE bf16* out) {
  const Scan scan = scan_of(t, p, qkv, positions, matrices, factors);
  State state;
  clear(state);
  if (p.has_state != 0) move_state<false>(t, p, scan, state, carried);
  scan_forward<false>(t, p, shared, scan, state, nullptr, out + scan.value_head * p.heads.value_size,
                      p.out_stride);
  if (p.has_state != 0) move_state<true>(t, p, scan, state, carried);
}

FUNCTION void delta_scan_again(Thread t, DeltaParams p, GROUP ScanShared& shared, DEVICE const bf16* qkv,
                               DEVICE const int* positions, DEVICE const bf16* matrices,
                               DEVICE const float* factors, DEVICE bf16* states, DEVICE bf16* updates) {
  const Scan scan = scan_of(t, p, qkv, positions, matrices, factors);
  State state;
  clear(state);
  scan_forward<true>(t, p, shared, scan, state, states, updates + updates_at(p, scan.first_item),
                     p.heads.value_size);
}

// Takes dS back through a chunk, and puts dv.
FUNCTION void scan_chunk_backward(Thread t, GROUP ScanStage& stage, LOCAL State& grad, DEVICE bf16* kept) {
  const ByToken later =
      scaled(read_state<false>(grad, stage, kept, t.lane).by_keys, stage.factors[kKeyWrites], 1.0F, t.lane);
  const ByToken grad_out = take_values(t, stage);
  const ByToken grad_updates = add_mixed<true>(later, grad_out, stage.scores, t.lane);
  decay_state(grad, stage);
  write_state(grad, scaled(grad_out, stage.factors[kQueryReads], 1.0F, t.lane), stage.q, t.lane);
  const ByToken grad_v = add_mixed<true>(no_values(), grad_updates, stage.solve, t.lane);
  put_values(t, stage, grad_v);
  write_state(grad, scaled(grad_v, stage.factors[kKeyReads], -1.0F, t.lane), stage.k, t.lane);
}

// Here a chunk belongs to the part that has its last token.
FUNCTION void delta_scan_backward(Thread t, DeltaParams p, GROUP ScanShared& shared, DEVICE const bf16* qkv,
                                  DEVICE const int* positions, DEVICE const bf16* matrices,
                                  DEVICE const float* factors, DEVICE const bf16* grad_out,
                                  DEVICE bf16* grad_states, DEVICE bf16* grad_qkv) {
  Scan scan = scan_of(t, p, qkv, positions, matrices, factors);
  scan.values = grad_out + scan.value_head * p.heads.value_size + scan.first_value;
  scan.values_stride = p.out_stride;
  grad_qkv += value_column(p.heads, scan.value_head) + scan.first_value;
  const int first = scan.begin / kChunkTokens;
  const int last = ceil_div(scan.end, kChunkTokens) - 1;
  const int last_own = scan.end == p.tokens ? last : scan.end / kChunkTokens - 1;
  if (last_own < first) return;
  State grad;
  clear(grad);
  NO_UNROLL for (int chunk = last; chunk >= first; --chunk) {
    advance(t, p, shared, scan, chunk, chunk == last, chunk > first ? chunk - 1 : -1);
    DEVICE bf16* kept = nullptr;
    if (chunk <= last_own) kept = grad_states + kept_state_at(p, scan.first_item + chunk, scan.wave_value, 0);
    if (scan.wave_value < p.heads.value_size)
      scan_chunk_backward(t, shared.stage[chunk % STAGES], grad, kept);
    if (chunk > last_own) continue;
    store_values(t, shared.stage[chunk % STAGES], grad_qkv + chunk * kChunkTokens * p.grad_qkv_stride,
                 p.grad_qkv_stride, tokens_from(p, chunk), p.heads.value_size - scan.first_value);
  }
}

#endif
