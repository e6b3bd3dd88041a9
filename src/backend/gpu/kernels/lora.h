#pragma once

// LoRA's thin products, fused into one pass over their large matrix: ops::LoraBackward, and ops::LoraDown and
// ops::SwiGlu with their backward passes. A kernel serves LORAS adapters, each with a large matrix of its
// own. "Thin" matrices are the [rows, rank] ones: down and grad_down.
//
// A group owns a strip of STRIP columns (group_x), and walks through its rows in steps of STEP. The groups
// with one group_y are a team, and teams take the steps in turn. Each step puts a block of each large matrix
// in group memory, where the waves multiply it while the next step's loads are in flight. The rank is padded
// with zeros to RANK_TILES tiles.
//
// Products "across" sum over columns and give a thin matrix. Products "down" sum over rows and give grad_a or
// grad_b. Both leave partial results, which lora_sums.h adds up:
//   across: [strip][lora][rows][rank]
//   down:   [team][lora][cols][rank] for grad_b, or [rank][cols] for grad_a, with cols in whole tiles
// Constants, such as: LORAS=2 STRIP=128 STEP=32 RANK_TILES=1 ACTIVATION=1 DROPS=1

// The arrays are in the order of the kernel's buffers.
struct LoraParams {
  long stride[3];         // of the large matrices
  long factor_stride[3];  // of a or b
  long thin_stride[3];    // of a thin matrix
  long down_start;        // in the partials, which begin with the products across
  int rows, cols, rank;
  int down_cols;  // of the products down
  // lora_backward takes up to three matrices. In the grid and the partials, they lie side by side in whole
  // strips.
  int first_strip[3], cols_of[3];
  int parts;  // adapters that share a layer's input, in neighbouring groups and side by side in the partials
  int jump;   // rows from one of a group's steps to its next
  unsigned stream, threshold;  // with DROPS: of the mask over a layer's input
};

#ifdef ON_GPU
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/blocks.h"
#include "backend/gpu/kernels/dropout.h"

typedef LoraParams Params;

enum {
  kBlockStride = STRIP + kPad,
  kThinStride = 16 * RANK_TILES + kPad,
  kRowTiles = STEP / 16,

  // A thread moves kRounds vectors of a block, all in the same columns, and one vector at most of a thin
  // matrix.
  kRounds = Rounds<STEP, STRIP>::kCount,
  kRoundRows = Rounds<STEP, STRIP>::kDown,
  kThinVecs = STEP * 2 * RANK_TILES,

  // Across, a task is one LoRA's tile of the rank. The waves that share a task each take a part of the
  // strip.
  kAcrossLoras = LORAS == 1 ? 1 : 2,
  kTasks = kAcrossLoras * RANK_TILES,
  kTaskWaves = kWaves / kTasks,
  kAcrossTiles = STRIP / 16 / kTaskWaves,
  // Down, each wave takes its part of the strip for every LoRA and the whole rank.
  kDownTiles = STRIP / 16 / kWaves,
};
static_assert(Rounds<STEP, STRIP>::kAreEven != 0 && LORAS * kThinVecs <= THREADS,
              "threads share a step evenly");
static_assert(kTaskWaves * kTasks == kWaves && 16 * kDownTiles * kWaves == STRIP,
              "waves share a strip evenly");

struct alignas(16) Shared {
  bf16 block[LORAS][STEP * kBlockStride];
  bf16 thin[LORAS][STEP * kThinStride];  // the step's rows of a thin matrix
  float across[kWaves][kRowTiles][256];  // each wave's tiles, as [value][lane]
};

FUNCTION int first_row(Thread t) { return t.group_y * STEP; }

// Where the thread's first vector lies in a block, and in the matrix.
FUNCTION int row_in_block(Thread t) { return t.index / (STRIP / 8); }
FUNCTION int col_in_block(Thread t) { return t.index % (STRIP / 8) * 8; }
FUNCTION int col_in_matrix(Thread t) { return t.group_x * STRIP + col_in_block(t); }

FUNCTION long first_offset(Thread t, long stride) {
  return (first_row(t) + row_in_block(t)) * stride + col_in_matrix(t);
}

// Whether a vector of the strip is cut short. The others get a loop of their own with no code for that, which
// would take registers that they cannot spare.
FUNCTION bool is_ragged(Thread t, Params p) { return p.cols % 8 != 0 && (t.group_x + 1) * STRIP > p.cols; }

// Whether the matrix has the thread's vector, in the step that starts at `row`.
FUNCTION bool has_vec(Thread t, Params p, int row, int round) {
  return col_in_matrix(t) < p.cols && row_in_block(t) < p.rows - row - round * kRoundRows;
}

// A thread's vectors of a block.
struct Share {
  Chunk vec[kRounds];
};

// Zero beyond the matrix. Here and below, a pointer into a matrix is at the thread's first vector of the
// step.
template <bool kRagged>
FUNCTION Share fetch_share(Thread t, Params p, DEVICE const bf16* from, long stride, int row) {
  const int count = kRagged ? p.cols - col_in_matrix(t) : 8;
  Share share;
  UNROLL for (int round = 0; round < kRounds; ++round) {
    share.vec[round] =
        has_vec(t, p, row, round) ? fetch_vec(from + round * kRoundRows * stride, count) : empty_chunk();
  }
  return share;
}

FUNCTION void put_vec(Thread t, GROUP bf16* block, int round, Chunk vec) {
  store_chunk(block + (row_in_block(t) + round * kRoundRows) * kBlockStride + col_in_block(t), vec);
}

// The dropout keys of a thread's vectors.
struct Keys {
  int of[kRounds];
};

FUNCTION Keys fetch_keys(Thread t, Params p, DEVICE const int* keys, int row) {
  Keys fetched;
  UNROLL for (int round = 0; round < kRounds; ++round) {
    fetched.of[round] =
        DROPS != 0 ? keys[smaller(row + row_in_block(t) + round * kRoundRows, p.rows - 1)] : 0;
  }
  return fetched;
}

// A vector of a layer's input, as LoRA sees it.
FUNCTION void put_input(Thread t, Params p, GROUP bf16* block, int round, Chunk vec, LOCAL const Keys& keys) {
  if (DROPS != 0)
    vec = drop_values(vec, mask_of_row(keys.of[round], p.stream, p.threshold), col_in_matrix(t));
  put_vec(t, block, round, vec);
}

template <bool kRagged>
FUNCTION void store_result(Thread t, Params p, DEVICE bf16* to, long stride, int row, int round, Vec8 vec) {
  const int count = kRagged ? p.cols - col_in_matrix(t) : 8;
  if (has_vec(t, p, row, round)) store_vec(to + round * kRoundRows * stride, vec, count);
}

// The LoRA whose thin matrix the thread moves: none if that is LORAS or more.
FUNCTION int thin_lora(Thread t) { return t.index / kThinVecs; }
FUNCTION int thin_row(Thread t) { return t.index % kThinVecs / (2 * RANK_TILES); }
FUNCTION int thin_col(Thread t) { return t.index % (2 * RANK_TILES) * 8; }

FUNCTION Chunk fetch_thin(Thread t, Params p, DEVICE const bf16* thin, long stride, int row) {
  row += thin_row(t);
  const bool inside = thin_lora(t) < LORAS && row < p.rows && thin_col(t) < p.rank;
  return inside ? load_chunk(thin + row * stride + thin_col(t)) : empty_chunk();
}

FUNCTION void put_thin(Thread t, GROUP Shared& shared, Chunk vec) {
  if (thin_lora(t) < LORAS)
    store_chunk(shared.thin[thin_lora(t)] + thin_row(t) * kThinStride + thin_col(t), vec);
}

// Products across are found transposed, so that a or b^T is the factor that stays in registers.
struct HeldFactor {
  TileA tile[kAcrossTiles];
};

FUNCTION int across_lora(Thread t) { return t.wave / kTaskWaves / RANK_TILES; }
FUNCTION int across_col(Thread t) { return t.wave % kTaskWaves * kAcrossTiles * 16; }

// The wave's part of a [rank, cols] matrix with these two strides.
FUNCTION HeldFactor hold_factor(Thread t, Params p, DEVICE const bf16* from, long rank_stride,
                                long col_stride) {
  HeldFactor factor;
  UNROLL for (int k = 0; k < kAcrossTiles; ++k) {
    TileC c;
    UNROLL for (int e = 0; e < kTileValues; ++e) {
      const int rank = t.wave / kTaskWaves % RANK_TILES * 16 + row_of(t.lane, slot_of(e));
      const int col = t.group_x * STRIP + across_col(t) + 16 * k + column_of(t.lane, e);
      // Loads that are always inside the matrix need no branch, which would make each wait for the last.
      const float value =
          load_one(from + smaller(rank, p.rank - 1) * rank_stride + smaller(col, p.cols - 1) * col_stride);
      c.value[e] = rank < p.rank && col < p.cols ? value : 0.0F;
    }
    factor.tile[k] = to_operand(c, t.lane);
  }
  return factor;
}

FUNCTION void multiply_across(Thread t, GROUP Shared& shared, LOCAL const HeldFactor& factor) {
  UNROLL for (int i = 0; i < kRowTiles; ++i) {
    GROUP const bf16* from = shared.block[across_lora(t)] + 16 * i * kBlockStride + across_col(t);
    TileC c = zero_tile();
    UNROLL for (int k = 0; k < kAcrossTiles; ++k) {
      multiply_add(c, factor.tile[k], load_b_nk(from + 16 * k, kBlockStride, t.lane));
    }
    UNROLL for (int e = 0; e < kTileValues; ++e) shared.across[t.wave][i][e * WAVE + t.lane] = c.value[e];
  }
}

// Adds up the waves of each task, for the step that starts at `row`.
FUNCTION void store_across(Thread t, Params p, GROUP Shared& shared, DEVICE float* partials, int row) {
  NO_UNROLL for (int index = t.index; index < kTasks * kRowTiles * 256; index += THREADS) {
    const int task = index / 256 / kRowTiles;
    const int tile = index / 256 % kRowTiles;
    float sum = 0.0F;
    UNROLL for (int wave = 0; wave < kTaskWaves; ++wave) sum +=
        shared.across[task * kTaskWaves + wave][tile][index % 256];
    const int e = index % 256 / WAVE;
    const int rank = task % RANK_TILES * 16 + row_of(t.lane, slot_of(e));
    const int at = row + 16 * tile + column_of(t.lane, e);
    const long matrix = t.group_x * kAcrossLoras + task / RANK_TILES;
    if (rank < p.rank && at < p.rows) partials[(matrix * p.rows + at) * p.parts * p.rank + rank] = sum;
  }
}

// One LoRA's product down, so far.
struct DownSums {
  TileC tile[RANK_TILES][kDownTiles];
};

FUNCTION DownSums zero_sums() {
  DownSums sums;
  UNROLL for (int r = 0; r < RANK_TILES; ++r) {
    UNROLL for (int j = 0; j < kDownTiles; ++j) sums.tile[r][j] = zero_tile();
  }
  return sums;
}

// sums += block^T thin, or with kRankFirst its transpose.
template <bool kRankFirst>
FUNCTION void multiply_down(Thread t, GROUP Shared& shared, int lora, LOCAL DownSums& sums) {
  UNROLL for (int k = 0; k < STEP; k += 16) {
    GROUP const bf16* block = shared.block[lora] + k * kBlockStride + t.wave * kDownTiles * 16;
    UNROLL for (int r = 0; r < RANK_TILES; ++r) {
      GROUP const bf16* thin = shared.thin[lora] + k * kThinStride + 16 * r;
      if (kRankFirst) {
        const TileA a = load_a_km(thin, kThinStride, t.lane);
        UNROLL for (int j = 0; j < kDownTiles; ++j) {
          multiply_add(sums.tile[r][j], a, load_b_kn(block + 16 * j, kBlockStride, t.lane));
        }
      } else {
        const TileB b = load_b_kn(thin, kThinStride, t.lane);
        UNROLL for (int j = 0; j < kDownTiles; ++j) {
          multiply_add(sums.tile[r][j], load_a_km(block + 16 * j, kBlockStride, t.lane), b);
        }
      }
    }
  }
}

template <bool kRankFirst>
FUNCTION void store_down(Thread t, Params p, DEVICE float* partials, int lora, LOCAL const DownSums& sums) {
  const int cols = 16 * ceil_div(p.cols, 16);
  partials += p.down_start + long(t.group_y * LORAS + lora) * p.down_cols * p.parts * p.rank;
  UNROLL for (int r = 0; r < RANK_TILES; ++r) {
    UNROLL for (int j = 0; j < kDownTiles; ++j) {
      UNROLL for (int e = 0; e < kTileValues; e += 2) {
        const int down = row_of(t.lane, slot_of(e));
        const int along = column_of(t.lane, e);
        const int rank = 16 * r + (kRankFirst ? down : along);
        const int col = t.group_x * STRIP + 16 * (t.wave * kDownTiles + j) + (kRankFirst ? along : down);
        if (rank >= p.rank || col >= cols) continue;
        // Two values in one store.
        const unsigned long low = as_bits(sums.tile[r][j].value[e]);
        const unsigned long high = as_bits(sums.tile[r][j].value[e + 1]);
        DEVICE float* at = partials + (kRankFirst ? rank * cols + col : col * p.rank + rank);
        *reinterpret_cast<DEVICE unsigned long*>(at) = low | (high << 32);
      }
    }
  }
}

template <bool kRagged>
FUNCTION void lora_backward_strip(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* grad_out,
                                  DEVICE const bf16* b, DEVICE const bf16* thin, DEVICE float* partials) {
  grad_out += first_offset(t, p.stride[0]);
  Share d = fetch_share<kRagged>(t, p, grad_out, p.stride[0], first_row(t));
  Chunk thin_vec = fetch_thin(t, p, thin, p.thin_stride[0], first_row(t));
  const HeldFactor factor = hold_factor(t, p, b, 1, p.factor_stride[0]);
  DownSums grad_b = zero_sums();

  NO_UNROLL for (int row = first_row(t); row < p.rows; row += p.jump) {
    UNROLL for (int round = 0; round < kRounds; ++round) put_vec(t, shared.block[0], round, d.vec[round]);
    put_thin(t, shared, thin_vec);
    grad_out += p.jump * p.stride[0];
    thin_vec = fetch_thin(t, p, thin, p.thin_stride[0], row + p.jump);
    d = fetch_share<kRagged>(t, p, grad_out, p.stride[0], row + p.jump);
    barrier();
    multiply_across(t, shared, factor);
    multiply_down<false>(t, shared, 0, grad_b);
    barrier();
    store_across(t, p, shared, partials, row);
  }
  store_down<false>(t, p, partials, 0, grad_b);
}

template <typename Value>
FUNCTION Value of_strip(Thread t, Params p, Value first, Value second, Value third) {
  return t.group_x >= p.first_strip[2] ? third : t.group_x >= p.first_strip[1] ? second : first;
}

FUNCTION void lora_backward(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* grad_out_0,
                            DEVICE const bf16* grad_out_1, DEVICE const bf16* grad_out_2,
                            DEVICE const bf16* b_0, DEVICE const bf16* b_1, DEVICE const bf16* b_2,
                            DEVICE const bf16* down_0, DEVICE const bf16* down_1, DEVICE const bf16* down_2,
                            DEVICE float* partials) {
  DEVICE const bf16* grad_out = of_strip(t, p, grad_out_0, grad_out_1, grad_out_2);
  DEVICE const bf16* b = of_strip(t, p, b_0, b_1, b_2);
  DEVICE const bf16* thin = of_strip(t, p, down_0, down_1, down_2);
  p.stride[0] = of_strip(t, p, p.stride[0], p.stride[1], p.stride[2]);
  p.factor_stride[0] = of_strip(t, p, p.factor_stride[0], p.factor_stride[1], p.factor_stride[2]);
  p.thin_stride[0] = of_strip(t, p, p.thin_stride[0], p.thin_stride[1], p.thin_stride[2]);
  p.cols = of_strip(t, p, p.cols_of[0], p.cols_of[1], p.cols_of[2]);
  const int first = of_strip(t, p, 0, p.first_strip[1], p.first_strip[2]);
  t.group_x -= first;
  partials += long(first) * p.rows * p.rank;
  p.down_start += long(first) * (STRIP - p.rows) * p.rank;
  if (is_ragged(t, p)) return lora_backward_strip<true>(t, p, shared, grad_out, b, thin, partials);
  lora_backward_strip<false>(t, p, shared, grad_out, b, thin, partials);
}

// `thin` is a or, with kBackward, grad_down.
template <bool kRagged, bool kBackward>
FUNCTION void input_strip(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                          DEVICE const bf16* thin, DEVICE const int* keys, DEVICE float* partials) {
  x += first_offset(t, p.stride[0]);
  Share share = fetch_share<kRagged>(t, p, x, p.stride[0], first_row(t));
  Keys own_keys = fetch_keys(t, p, keys, first_row(t));
  Chunk thin_vec = kBackward ? fetch_thin(t, p, thin, p.thin_stride[0], first_row(t)) : empty_chunk();
  HeldFactor factor = {};
  if (!kBackward) factor = hold_factor(t, p, thin, p.factor_stride[0], 1);
  DownSums grad_a = zero_sums();

  NO_UNROLL for (int row = first_row(t); row < p.rows; row += p.jump) {
    UNROLL for (int round = 0; round < kRounds; ++round)
        put_input(t, p, shared.block[0], round, share.vec[round], own_keys);
    if (kBackward) put_thin(t, shared, thin_vec);
    x += p.jump * p.stride[0];
    if (kBackward) thin_vec = fetch_thin(t, p, thin, p.thin_stride[0], row + p.jump);
    share = fetch_share<kRagged>(t, p, x, p.stride[0], row + p.jump);
    own_keys = fetch_keys(t, p, keys, row + p.jump);
    barrier();
    if (kBackward) multiply_down<true>(t, shared, 0, grad_a);
    if (!kBackward) multiply_across(t, shared, factor);
    barrier();
    if (!kBackward) store_across(t, p, shared, partials, row);
  }
  if (kBackward) store_down<true>(t, p, partials, 0, grad_a);
}

template <bool kBackward>
FUNCTION void input_part(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                         DEVICE const bf16* thin, DEVICE const int* keys, DEVICE float* partials) {
  const int part = t.group_x % p.parts;
  t.group_x /= p.parts;
  p.stream += unsigned(part);
  thin += part * p.rank * (kBackward ? 1 : p.factor_stride[0]);
  partials += long(part) * p.rank * (kBackward ? 16 * ceil_div(p.cols, 16) : 1);
  if (is_ragged(t, p)) return input_strip<true, kBackward>(t, p, shared, x, thin, keys, partials);
  input_strip<false, kBackward>(t, p, shared, x, thin, keys, partials);
}

FUNCTION void lora_down(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x, DEVICE const bf16* a,
                        DEVICE const int* keys, DEVICE float* partials) {
  input_part<false>(t, p, shared, x, a, keys, partials);
}

FUNCTION void lora_down_backward(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* x,
                                 DEVICE const bf16* grad_down, DEVICE const int* keys,
                                 DEVICE float* partials) {
  input_part<true>(t, p, shared, x, grad_down, keys, partials);
}

template <bool kRagged>
FUNCTION void swiglu_strip(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* gate,
                           DEVICE const bf16* up, DEVICE bf16* out, DEVICE const bf16* a,
                           DEVICE const int* keys, DEVICE float* partials) {
  gate += first_offset(t, p.stride[0]);
  up += first_offset(t, p.stride[1]);
  out += first_offset(t, p.stride[2]);
  Share g = fetch_share<kRagged>(t, p, gate, p.stride[0], first_row(t));
  Share u = fetch_share<kRagged>(t, p, up, p.stride[1], first_row(t));
  Keys own_keys = fetch_keys(t, p, keys, first_row(t));
  const HeldFactor factor = hold_factor(t, p, a, p.factor_stride[0], 1);

  NO_UNROLL for (int row = first_row(t); row < p.rows; row += p.jump) {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const Vec8 result = gated<ACTIVATION>(g.vec[round], u.vec[round], empty_chunk()).out;
      put_input(t, p, shared.block[0], round, pack_vec(result), own_keys);
      store_result<kRagged>(t, p, out, p.stride[2], row, round, result);
    }
    gate += p.jump * p.stride[0];
    up += p.jump * p.stride[1];
    out += p.jump * p.stride[2];
    g = fetch_share<kRagged>(t, p, gate, p.stride[0], row + p.jump);
    u = fetch_share<kRagged>(t, p, up, p.stride[1], row + p.jump);
    own_keys = fetch_keys(t, p, keys, row + p.jump);
    barrier();
    multiply_across(t, shared, factor);
    barrier();
    store_across(t, p, shared, partials, row);
  }
}

FUNCTION void swiglu_with_lora(Thread t, Params p, GROUP Shared& shared, DEVICE const bf16* gate,
                               DEVICE const bf16* up, DEVICE bf16* out, DEVICE const bf16* a,
                               DEVICE const int* keys, DEVICE float* partials) {
  if (is_ragged(t, p)) return swiglu_strip<true>(t, p, shared, gate, up, out, a, keys, partials);
  swiglu_strip<false>(t, p, shared, gate, up, out, a, keys, partials);
}

#if LORAS == 3

// `b` is the wave's own, and `thin` the thread's.
template <bool kRagged>
FUNCTION void swiglu_backward_strip(Thread t, Params p, GROUP Shared& shared, DEVICE bf16* gate,
                                    DEVICE bf16* up, DEVICE const bf16* grad_out, DEVICE const bf16* b,
                                    DEVICE const bf16* thin, DEVICE const int* keys, DEVICE float* partials) {
  long thin_stride = p.thin_stride[0];
  if (thin_lora(t) == 1) thin_stride = p.thin_stride[1];
  if (thin_lora(t) == 2) thin_stride = p.thin_stride[2];
  long b_stride = p.factor_stride[0];
  if (across_lora(t) == 1) b_stride = p.factor_stride[1];
  gate += first_offset(t, p.stride[0]);
  up += first_offset(t, p.stride[1]);
  grad_out += first_offset(t, p.stride[2]);
  Share g = fetch_share<kRagged>(t, p, gate, p.stride[0], first_row(t));
  Share u = fetch_share<kRagged>(t, p, up, p.stride[1], first_row(t));
  Share d = fetch_share<kRagged>(t, p, grad_out, p.stride[2], first_row(t));
  Chunk thin_vec = fetch_thin(t, p, thin, thin_stride, first_row(t));
  Keys own_keys = fetch_keys(t, p, keys, first_row(t));
  const HeldFactor factor = hold_factor(t, p, b, 1, b_stride);
  DownSums grad_gate_b = zero_sums();
  DownSums grad_up_b = zero_sums();
  DownSums grad_out_a = zero_sums();

  NO_UNROLL for (int row = first_row(t); row < p.rows; row += p.jump) {
    put_thin(t, shared, thin_vec);
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const GatedVecs vecs = gated<ACTIVATION>(g.vec[round], u.vec[round], d.vec[round]);
      put_vec(t, shared.block[0], round, pack_vec(vecs.grad_gate));
      store_result<kRagged>(t, p, gate, p.stride[0], row, round, vecs.grad_gate);
      put_vec(t, shared.block[1], round, pack_vec(vecs.grad_up));
      store_result<kRagged>(t, p, up, p.stride[1], row, round, vecs.grad_up);
      put_input(t, p, shared.block[2], round, pack_vec(vecs.out), own_keys);
    }
    gate += p.jump * p.stride[0];
    up += p.jump * p.stride[1];
    grad_out += p.jump * p.stride[2];
    thin_vec = fetch_thin(t, p, thin, thin_stride, row + p.jump);
    g = fetch_share<kRagged>(t, p, gate, p.stride[0], row + p.jump);
    u = fetch_share<kRagged>(t, p, up, p.stride[1], row + p.jump);
    d = fetch_share<kRagged>(t, p, grad_out, p.stride[2], row + p.jump);
    own_keys = fetch_keys(t, p, keys, row + p.jump);
    barrier();
    multiply_across(t, shared, factor);
    multiply_down<false>(t, shared, 0, grad_gate_b);
    multiply_down<false>(t, shared, 1, grad_up_b);
    multiply_down<true>(t, shared, 2, grad_out_a);
    barrier();
    store_across(t, p, shared, partials, row);
  }
  store_down<false>(t, p, partials, 0, grad_gate_b);
  store_down<false>(t, p, partials, 1, grad_up_b);
  store_down<true>(t, p, partials, 2, grad_out_a);
}

// Replaces gate and up by their gradients. The LoRAs are those of grad_gate, grad_up and SwiGLU's result.
FUNCTION void swiglu_backward_with_lora(Thread t, Params p, GROUP Shared& shared, DEVICE bf16* gate,
                                        DEVICE bf16* up, DEVICE const bf16* grad_out,
                                        DEVICE const bf16* gate_b, DEVICE const bf16* up_b,
                                        DEVICE const bf16* gate_down, DEVICE const bf16* up_down,
                                        DEVICE const bf16* out_grad_down, DEVICE const int* keys,
                                        DEVICE float* partials) {
  DEVICE const bf16* b = across_lora(t) == 0 ? gate_b : up_b;
  DEVICE const bf16* thin = thin_lora(t) == 0 ? gate_down : thin_lora(t) == 1 ? up_down : out_grad_down;
  if (is_ragged(t, p))
    return swiglu_backward_strip<true>(t, p, shared, gate, up, grad_out, b, thin, keys, partials);
  swiglu_backward_strip<false>(t, p, shared, gate, up, grad_out, b, thin, keys, partials);
}

#endif

#endif
