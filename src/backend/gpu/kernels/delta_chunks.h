#pragma once

// ops::DeltaRule in chunks of tokens: what its kernels share, and the first of them, which finds all that
// does not depend on the state. docs/recurrent.md has the formulas, in the same letters.
// Constants, such as: KEY_SIZE=128 STAGES=2

#include "backend/gpu/kernels/recurrent.h"

enum { kChunkTokens = 32, kChunkPairs = kChunkTokens * kChunkTokens };

// What delta_prepare leaves for each chunk of each value head. Matrices are bf16 [earlier token, later
// token], and only the backward pass has the last two.
enum { kSolveMatrix, kScoreMatrix, kOverlapMatrix, kDecayMatrix, kChunkMatrices };  // T, P, A and D
// Factors are f32, one for each token. With the L2 norms in them, q and k serve as they are stored.
enum {
  kKeyReads,    // gamma * key norm
  kQueryReads,  // gamma * query norm
  kKeyWrites,   // rho * key norm
  kSurvival,    // gamma
  kQueryNorms,
  kKeyNorms,
  kChunkFactors,
};

struct DeltaParams {
  DeltaHeadParams heads;
  long qkv_stride;
  long out_stride;  // or grad_out's
  long grad_qkv_stride, grad_b_stride, grad_a_stride;
  int tokens, chunks;
  int first_key_head, key_heads;  // of this launch
  int matrices;                   // that each chunk has
  int parts;                      // of the tokens, which a scan takes side by side
  int has_state;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/blocks.h"

// The gradient of b is divided by beta, which must therefore stay a normal number.
#define LOWEST_B (-40.0F)

enum {
  kKeyTiles = (KEY_SIZE + 15) / 16,
  kKeyStride = 16 * kKeyTiles + kPad,  // in group memory
  kTokenTiles = kChunkTokens / 16,
  kPairStride = kChunkTokens + kPad,
  kPairTiles = 3,  // of a chunk's matrix, on and above its diagonal
};

FUNCTION int earlier_tile(int pair_tile) { return pair_tile / 2; }
FUNCTION int later_tile(int pair_tile) { return (pair_tile + 1) / 2; }

// The number of a value head's chunk in the scratch memory.
FUNCTION long item_of(DeltaParams p, int key_head, int member, int chunk) {
  return long((key_head - p.first_key_head) * p.heads.group + member) * p.chunks + chunk;
}

FUNCTION long matrix_at(DeltaParams p, long item, int matrix) {
  return (item * p.matrices + matrix) * kChunkPairs;
}
FUNCTION long factors_at(long item, int factor) { return (item * kChunkFactors + factor) * kChunkTokens; }
FUNCTION long updates_at(DeltaParams p, long item) { return item * kChunkTokens * p.heads.value_size; }

// Kept states are bf16 [value / 16][key / 8][value % 16][key % 8], so that a wave writes whole lines.
FUNCTION int within_kept_rows(int value, int key) { return key / 8 * 128 + value * 8 + key % 8; }

FUNCTION long kept_state_at(DeltaParams p, long item, int value, int key) {
  return (item * ceil_div(p.heads.value_size, 16) + value / 16) * (16 * KEY_SIZE) +
         within_kept_rows(value % 16, key);
}

FUNCTION int tokens_from(DeltaParams p, int chunk) { return p.tokens - chunk * kChunkTokens; }

// As copy_block, where rows are made of whole vectors. With no path for ragged ones, it leaves a scan the
// registers that its state needs. Two STAGES mean that copies are asynchronous; otherwise all loads go first.
template <int kRows, int kCols>
FUNCTION void copy_vecs(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows, int cols) {
  enum { kAcross = kCols / 8, kVecs = kRows * kAcross, kRounds = (kVecs + THREADS - 1) / THREADS };
  Chunk fetched[kRounds];
  UNROLL for (int pass = 0; pass < 2; ++pass) {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const unsigned vec = round * THREADS + t.index;
      if (kVecs % THREADS != 0 && vec >= kVecs) continue;
      const int row = int(vec / kAcross);
      const int col = int(vec % kAcross) * 8;
      const bool inside = row < rows && col < cols;
      DEVICE const bf16* source = from + (inside ? row * stride + col : 0);
      GROUP bf16* target = to + row * (kCols + kPad) + col;
      if (STAGES == 2 && pass == 0) copy_async(target, source, inside ? 8 : 0);
      if (STAGES == 1 && pass == 0) fetched[round] = load_chunk(source);
      if (STAGES == 1 && pass == 1) store_chunk(target, inside ? fetched[round] : empty_chunk());
    }
  }
}

// Starts to copy a chunk's queries and keys.
FUNCTION void copy_queries_and_keys(Thread t, DeltaParams p, GROUP bf16* q, GROUP bf16* k,
                                    DEVICE const bf16* qkv, int key_head, int chunk) {
  qkv += chunk * kChunkTokens * p.qkv_stride;
  copy_vecs<kChunkTokens, 16 * kKeyTiles>(t, q, qkv + query_column(p.heads, key_head), p.qkv_stride,
                                          tokens_from(p, chunk), KEY_SIZE);
  copy_vecs<kChunkTokens, 16 * kKeyTiles>(t, k, qkv + key_column(p.heads, key_head), p.qkv_stride,
                                          tokens_from(p, chunk), KEY_SIZE);
}

// Of each pair, the queries come first and the keys second.
struct alignas(16) PrepareShared {
  bf16 heads[2][kChunkTokens * kKeyStride];
  float dots[2][kChunkTokens][kChunkTokens + 4];  // with the keys, [later token][earlier token]
  float norms[2][kChunkTokens];
  float beta[THREADS], decay[THREADS];  // [value head][token]
};

FUNCTION void find_dots_and_norms(Thread t, DeltaParams p, GROUP PrepareShared& shared) {
  NO_UNROLL for (int task = t.wave; task < 2 * kPairTiles; task += kWaves) {
    const int side = task / kPairTiles;
    const int later = 16 * later_tile(task % kPairTiles);
    const int earlier = 16 * earlier_tile(task % kPairTiles);
    TileC dots = zero_tile();
    UNROLL for (int i = 0; i < kKeyTiles; ++i) {
      multiply_add(dots, load_a_mk(shared.heads[side] + later * kKeyStride + 16 * i, kKeyStride, t.lane),
                   load_b_nk(shared.heads[1] + earlier * kKeyStride + 16 * i, kKeyStride, t.lane));
    }
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      shared.dots[side][later + row_of(t.lane, slot_of(e))][earlier + column_of(t.lane, e)] = dots.value[e];
    }
  }
  const int task = THREADS - 1 - t.index;  // the last waves have had the fewest tiles
  if (task >= 2 * kChunkTokens) return;
  const int side = task / kChunkTokens;
  const int token = task % kChunkTokens;
  float squares = p.heads.l2_epsilon;
  NO_UNROLL for (int col = 0; col < KEY_SIZE; col += 8) {
    const Vec8 vec = to_vec(load_chunk(shared.heads[side] + token * kKeyStride + col));
    squares += dot_vecs(vec, vec);
  }
  shared.norms[side][token] = (side == 0 ? p.heads.query_scale : 1.0F) / square_root(squares);
}

// A thread finds what token `own` gives each later one: a row of each matrix, T's by forward substitution.
// The decays only scale T's entries, and as running products they never overflow.
FUNCTION void prepare_token(DeltaParams p, GROUP PrepareShared& shared, GROUP const float* beta,
                            GROUP const float* decay, int own, DEVICE bf16* matrices, DEVICE float* factors) {
  const float own_norm = shared.norms[1][own];
  float solved[kChunkTokens];  // T without decay, times the later key's norm
  float since_own = 1.0F;
  float survival = 1.0F;
  UNROLL for (int first = 0; first < kChunkTokens; first += 8) {
    Vec8 rows[kChunkMatrices];
    UNROLL for (int matrix = 0; matrix < kChunkMatrices; ++matrix) rows[matrix] = zero_vec();
    UNROLL for (int i = 0; i < 8; ++i) {
      const int token = first + i;
      solved[token] = 0.0F;
      survival *= token <= own ? decay[token] : 1.0F;
      since_own *= token > own ? decay[token] : 1.0F;
      if (token < own) continue;
      float explained = 0.0F;
      UNROLL for (int m = 0; m < kChunkTokens; ++m) {
        if (m < token) explained += shared.dots[1][token][m] * solved[m];
      }
      const float norm = shared.norms[1][token];
      const float entry = beta[token] * (token == own ? 1.0F : -norm * explained);
      solved[token] = norm * entry;
      rows[kSolveMatrix].value[i] = since_own * entry;
      rows[kScoreMatrix].value[i] =
          since_own * own_norm * shared.norms[0][token] * shared.dots[0][token][own];
      rows[kOverlapMatrix].value[i] = since_own * own_norm * norm * shared.dots[1][token][own];
      rows[kDecayMatrix].value[i] = since_own;
    }
    UNROLL for (int matrix = 0; matrix < kChunkMatrices; ++matrix) {
      if (matrix < p.matrices)
        store_vec(matrices + matrix * kChunkPairs + own * kChunkTokens + first, rows[matrix], 8);
    }
  }
  factors[kKeyReads * kChunkTokens + own] = survival * own_norm;
  factors[kQueryReads * kChunkTokens + own] = survival * shared.norms[0][own];
  factors[kKeyWrites * kChunkTokens + own] = since_own * own_norm;
  factors[kSurvival * kChunkTokens + own] = survival;
  factors[kQueryNorms * kChunkTokens + own] = shared.norms[0][own];
  factors[kKeyNorms * kChunkTokens + own] = own_norm;
}

// A group takes one chunk of one key head. A sequence's first token has a decay of zero, which is all that
// keeps sequences apart. Tokens past the last change nothing.
FUNCTION void delta_prepare(Thread t, DeltaParams p, GROUP PrepareShared& shared, DEVICE const bf16* qkv,
                            DEVICE const bf16* b, DEVICE const bf16* a, DEVICE const float* a_log,
                            DEVICE const float* dt_bias, DEVICE const int* positions, DEVICE bf16* matrices,
                            DEVICE float* factors) {
  const int key_head = p.first_key_head + t.group_x % p.key_heads;
  const int chunk = t.group_x / p.key_heads;
  copy_queries_and_keys(t, p, shared.heads[0], shared.heads[1], qkv, key_head, chunk);
  commit_copies();

  const int own = t.index % kChunkTokens;
  const int token = chunk * kChunkTokens + own;
  NO_UNROLL for (int first = 0; first < p.heads.group; first += THREADS / kChunkTokens) {
    const int member = first + t.index / kChunkTokens;
    float beta = 0.0F;
    float decay = 1.0F;
    if (member < p.heads.group && token < p.tokens) {
      const int head = value_head_of(p.heads, key_head, member);
      beta = logistic(maximum(load_one(b + token * p.heads.b_stride + head), LOWEST_B));
      decay = decay_of(load_one(a + token * p.heads.a_stride + head), a_log[head], dt_bias[head]);
      if (p.has_state == 0 && positions[token] == 0) decay = 0.0F;
    }
    wait_for_copies<0>();
    barrier();
    shared.beta[t.index] = beta;
    shared.decay[t.index] = decay;
    if (first == 0) find_dots_and_norms(t, p, shared);
    barrier();
    if (member >= p.heads.group) continue;
    const long item = item_of(p, key_head, member, chunk);
    prepare_token(p, shared, shared.beta + t.index - own, shared.decay + t.index - own, own,
                  matrices + matrix_at(p, item, 0), factors + factors_at(item, 0));
  }
}

#endif
