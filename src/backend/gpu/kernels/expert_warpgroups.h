#pragma once

// ops::ExpertMatmul for dense weights, where the tiles have HAS_WARPGROUPS. Each compute unit keeps one
// group, which takes every `groups`-th block of the result. Its copies run three steps ahead of its products,
// and on into the next block.

enum { kWideRows = 128, kWideCols = 256, kWideThreads = 256 };

struct WideExpertParams {
  long a_stride, b_stride, extra_a_stride, extra_b_stride, bias_stride, out_stride;
  int n, k, extra_k;  // n is a multiple of 8
  int experts, groups;
  int b_rows, extra_b_rows;  // of each expert
  int extra_offset;
  int has_tokens, has_bias;
  float scale;
  int unused;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/blocks.h"

typedef WideExpertParams Params;

enum {
  kStages = 4,
  kPanel = kPanelSide * kPanelSide,
  kRoundRows = kWideThreads / 8,  // of a panel, which the group copies at once
  kRoundsA = kWideRows / kRoundRows,
  kRoundsB = kWideCols / kRoundRows,
};

struct alignas(16) Shared {
  bf16 a[kStages][kWideRows * kPanelSide];
  bf16 b[kStages][kWideCols * kPanelSide];
};

// Past the last block, `expert` is their count.
struct WideBlock {
  int number, expert;
  int blocks_above;  // the rows of blocks that earlier experts have
  int row, end_row, col;
};

FUNCTION WideBlock block_after(Params p, DEVICE const int* starts, WideBlock block) {
  const int across = ceil_div(p.n, int(kWideCols));
  block.number += p.groups;
  block.col = block.number % across * kWideCols;
  NO_UNROLL for (; block.expert < p.experts; ++block.expert) {
    const int start = starts[block.expert];
    block.end_row = starts[block.expert + 1];
    block.row = start + (block.number / across - block.blocks_above) * kWideRows;
    if (block.row < block.end_row) break;
    block.blocks_above += ceil_div(block.end_row - start, int(kWideRows));
  }
  return block;
}

struct Operands {
  DEVICE const bf16* a;
  DEVICE const bf16* b;
  DEVICE const bf16* extra_a;
  DEVICE const bf16* extra_b;
  DEVICE const int* starts;
  DEVICE const int* tokens;
};

// The step to be copied next. Its addresses are in bytes, so that each copy costs one multiply-add.
struct Fetcher {
  WideBlock block;
  bool is_extra;
  int depth;  // what is left of the product's k
  int stage;
  DEVICE const unsigned char* a;
  DEVICE const unsigned char* b;
  unsigned a_stride, b_stride;
  unsigned a_rows[kRoundsA];  // the thread's
  int rows, cols;             // of the result, from the thread's first on
};

FUNCTION void enter_product(Thread t, Params p, Operands from, bool is_extra, LOCAL Fetcher& fetcher) {
  const WideBlock block = fetcher.block;
  const int down = t.index / 8;
  const int across = t.index % 8 * 8;
  const long stride = is_extra ? p.extra_b_stride : p.b_stride;
  const long first =
      long(block.expert) * (is_extra ? p.extra_b_rows : p.b_rows) + (is_extra ? p.extra_offset : 0);
  DEVICE const bf16* b = (is_extra ? from.extra_b : from.b) + (first + down) * stride + across;
  fetcher.is_extra = is_extra;
  fetcher.depth = is_extra ? p.extra_k : p.k;
  fetcher.a = reinterpret_cast<DEVICE const unsigned char*>((is_extra ? from.extra_a : from.a) + across);
  fetcher.b = reinterpret_cast<DEVICE const unsigned char*>(b + block.col * (B_K_FIRST ? 1 : stride));
  fetcher.a_stride = unsigned(2 * (is_extra ? p.extra_a_stride : p.a_stride));
  fetcher.b_stride = unsigned(2 * stride);
  fetcher.rows = block.end_row - block.row - down;
  fetcher.cols = p.n - block.col - (B_K_FIRST ? across : down);
  UNROLL for (int round = 0; round < kRoundsA; ++round) {
    const int route = smaller(block.row + down + round * kRoundRows, block.end_row - 1);
    fetcher.a_rows[round] = p.has_tokens != 0 && !is_extra ? from.tokens[route] : route;
  }
}

FUNCTION DEVICE const bf16* row_at(DEVICE const unsigned char* first, unsigned row, unsigned stride) {
  return reinterpret_cast<DEVICE const bf16*>(first + static_cast<unsigned long>(row) * stride);
}

// Zeros arrive beyond k. What lies beyond the result's edge is left, since it reaches only dropped sums.
FUNCTION void copy_step(Thread t, GROUP Shared& shared, LOCAL const Fetcher& fetcher, int depth) {
  const int down = t.index / 8 % kRoundRows;
  const int across = t.index % 8 * 8;
  const int count = depth >= kPanelSide ? 8 : larger(0, smaller(8, depth - across));
  GROUP bf16* a = shared.a[fetcher.stage] + place_in_panel(down, across);
  GROUP bf16* b = shared.b[fetcher.stage] + place_in_panel(down, across);
  UNROLL for (int round = 0; round < kRoundsA; ++round) {
    DEVICE const bf16* source = row_at(fetcher.a, fetcher.a_rows[round], fetcher.a_stride);
    if (round * kRoundRows < fetcher.rows) copy_async(a + round * kRoundRows * kPanelSide, source, count);
  }
  UNROLL for (int round = 0; round < kRoundsB; ++round) {
    const int rows = (B_K_FIRST ? round % 2 : round) * kRoundRows;
    const int cols = B_K_FIRST ? round / 2 * kPanelSide : 0;
    DEVICE const bf16* source = row_at(fetcher.b, rows, fetcher.b_stride) + cols;
    const int k_count = depth >= kPanelSide || down + rows < depth ? 8 : 0;
    if ((B_K_FIRST ? cols : rows) < fetcher.cols)
      copy_async(b + round * kRoundRows * kPanelSide, source, B_K_FIRST ? k_count : count);
  }
}

// The extra product follows the main one.
FUNCTION void fetch_step(Thread t, Params p, GROUP Shared& shared, Operands from, LOCAL Fetcher& fetcher) {
  if (fetcher.depth >= kPanelSide) {
    copy_step(t, shared, fetcher, kPanelSide);
  } else if (fetcher.depth > 0) {
    copy_step(t, shared, fetcher, fetcher.depth);
  }
  commit_copies();
  fetcher.stage = (fetcher.stage + 1) & (kStages - 1);
  fetcher.depth -= kPanelSide;
  fetcher.a += 2L * kPanelSide;
  fetcher.b += B_K_FIRST ? long(kPanelSide) * fetcher.b_stride : 2L * kPanelSide;
  if (fetcher.depth > 0) return;
  const bool is_extra = !fetcher.is_extra && p.extra_k > 0;
  if (!is_extra) fetcher.block = block_after(p, from.starts, fetcher.block);
  if (fetcher.block.expert < p.experts) enter_product(t, p, from, is_extra, fetcher);
}

// While one step is multiplied, waits for the next to arrive and fills the stage of the one before.
FUNCTION void turn_stages(Thread t, Params p, GROUP Shared& shared, Operands from, LOCAL Fetcher& fetcher) {
  wait_for_copies<kStages - 3>();
  publish_copies();
  barrier();
  fetch_step(t, p, shared, from, fetcher);
}

// Lane i of four neighbours gets everyone's word i.
FUNCTION void transpose_words(int lane, LOCAL Chunk& chunk) {
  UNROLL for (int mask = 1; mask <= 2; mask *= 2) {
    const bool is_upper = (lane & mask) != 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      if ((i & mask) != 0) continue;
      const unsigned got =
          as_bits(shuffle_xor(as_float(is_upper ? chunk.word[i] : chunk.word[i + mask]), mask));
      chunk.word[i] = is_upper ? got : chunk.word[i];
      chunk.word[i + mask] = is_upper ? chunk.word[i + mask] : got;
    }
  }
}

FUNCTION void write_block(Thread t, Params p, WideBlock block, LOCAL const WideSums& sums,
                          DEVICE const float* bias, DEVICE bf16* out) {
  bias += block.expert * p.bias_stride;
  UNROLL for (int first = 0; first < kWideCols / 8; first += 4) {
    Chunk chunks[2];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int col = block.col + 8 * (first + i) + column_of(t.lane, 0);
      const bool has_bias = p.has_bias != 0 && col < p.n;
      const float low = has_bias ? bias[col] : 0.0F;
      const float high = has_bias ? bias[col + 1] : 0.0F;
      UNROLL for (int slot = 0; slot < 2; ++slot) {
        const int at = 4 * (first + i) + 2 * slot;
        chunks[slot].word[i] =
            pack_bf16(p.scale * (sums.value[at] + low), p.scale * (sums.value[at + 1] + high));
      }
    }
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      transpose_words(t.lane, chunks[slot]);
      const int row = block.row + 16 * t.wave + row_of(t.lane, slot);
      const int col = block.col + 8 * (first + t.lane % 4);
      if (row < block.end_row && col < p.n) store_chunk(out + row * p.out_stride + col, chunks[slot]);
    }
  }
}

FUNCTION void wide_expert_matmul(Thread t, WideExpertParams p, GROUP Shared& shared, DEVICE const bf16* a,
                                 DEVICE const bf16* b, DEVICE const bf16* extra_a, DEVICE const bf16* extra_b,
                                 DEVICE const float* bias, DEVICE const int* starts, DEVICE const int* tokens,
                                 DEVICE bf16* out) {
  const Operands from = {a, b, extra_a, extra_b, starts, tokens};
  Fetcher fetcher = {};
  fetcher.block.number = t.group_x - p.groups;
  fetcher.block = block_after(p, starts, fetcher.block);
  WideBlock block = fetcher.block;
  if (block.expert == p.experts) return;
  enter_product(t, p, from, false, fetcher);
  NO_UNROLL for (int i = 0; i < kStages - 1; ++i) fetch_step(t, p, shared, from, fetcher);
  wait_for_copies<kStages - 2>();
  publish_copies();
  barrier();

  const int warpgroup = same_in_wave(t.wave / 4);
  const int base_steps = ceil_div(p.k, int(kPanelSide));
  const int steps = base_steps + ceil_div(p.extra_k, int(kPanelSide));
  int stage = 0;
  while (block.expert < p.experts) {
    WideSums sums = {};
    // An expert's last block is half empty on average.
    const bool has_rows = same_in_wave(block.end_row - block.row) > warpgroup * kPanelSide;
    const int whole_steps = has_rows ? p.k / kPanelSide : 0;
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      GROUP const bf16* left = shared.a[stage] + warpgroup * kPanel;
      if (step < whole_steps) {
        begin_products(sums);
        UNROLL for (int k = 0; k < kPanelSide; k += 16)
            multiply_panels<B_K_FIRST != 0>(sums, left, shared.b[stage], k);
        commit_products();
      } else if (has_rows) {
        const int depth =
            step < base_steps ? p.k - step * kPanelSide : p.extra_k - (step - base_steps) * kPanelSide;
        NO_UNROLL for (int k = 0; k < smaller(kPanelSide, depth); k += 16) {
          begin_products(sums);
          multiply_panels<B_K_FIRST != 0>(sums, left, shared.b[stage], k);
          commit_products();
        }
      }
      wait_for_products<1>(sums);
      turn_stages(t, p, shared, from, fetcher);
      stage = (stage + 1) & (kStages - 1);
    }
    const WideBlock next = block_after(p, starts, block);
    wait_for_products<0>(sums);
    if (has_rows) write_block(t, p, block, sums, bias, out);
    block = next;
  }
}

#endif
