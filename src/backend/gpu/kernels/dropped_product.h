#pragma once

// ops::DroppedProduct, which is bound by writing its result. A group takes one block of it, and each wave 16
// rows of that. The rank comes through group memory in steps of one tile.

enum { kDroppedParts = 4, kDroppedWaves = 4, kDroppedRows = 16 * kDroppedWaves, kDroppedCols = 128 };

struct DroppedProductParams {
  long grad_down_stride, a_stride, addend_stride, out_stride;
  int rows, cols;
  int parts, rank;  // of each part
  unsigned stream, threshold;
  int has_addend;
};

#ifdef ON_GPU
#include "backend/gpu/kernels/blocks.h"
#include "backend/gpu/kernels/dropout.h"

enum { kTiles = kDroppedCols / 16, kThinStride = 16 + kPad, kWideStride = kDroppedCols + kPad };

struct alignas(16) DroppedShared {
  bf16 thin[kDroppedParts][kDroppedRows * kThinStride];
  bf16 a[kDroppedParts][16 * kWideStride];  // and at the end, the result
};
static_assert(16 * kDroppedParts == kDroppedRows, "the result takes the place of a");

struct RowOfTiles {
  TileC tile[kTiles];
};

FUNCTION void add_kept(Thread t, LOCAL TileC& sum, LOCAL const TileC& product, int col,
                       LOCAL const RowMask* masks) {
  UNROLL for (int e = 0; e < kTileValues; ++e) {
    if (is_kept(masks[slot_of(e)], col + column_of(t.lane, e))) sum.value[e] += product.value[e];
  }
}

FUNCTION void dropped_product(Thread t, DroppedProductParams p, GROUP DroppedShared& shared,
                              DEVICE const bf16* grad_down, DEVICE const bf16* a, DEVICE const int* keys,
                              DEVICE const bf16* addend, DEVICE bf16* out) {
  const int row = t.group_y * kDroppedRows;
  const int col = t.group_x * kDroppedCols;
  int own_keys[kLaneRows];
  UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
    own_keys[slot] = keys[smaller(row + 16 * t.wave + row_of(t.lane, slot), p.rows - 1)];
  }
  RowOfTiles sums;
  UNROLL for (int j = 0; j < kTiles; ++j) sums.tile[j] = zero_tile();

  // A mask is linear, so each step's product is masked by itself. The parts take their steps together.
  NO_UNROLL for (int done = 0; done < p.rank; done += 16) {
    if (done > 0) barrier();
    NO_UNROLL for (int part = 0; part < p.parts; ++part) {
      const int first = part * p.rank + done;
      copy_block<kDroppedRows, 16, true>(t, shared.thin[part], grad_down + row * p.grad_down_stride + first,
                                         p.grad_down_stride, p.rows - row, p.rank - done);
      copy_block<16, kDroppedCols, true>(t, shared.a[part], a + first * p.a_stride + col, p.a_stride,
                                         p.rank - done, p.cols - col);
    }
    commit_copies();
    wait_for_copies<0>();
    barrier();
    NO_UNROLL for (int part = 0; part < p.parts; ++part) {
      RowMask masks[kLaneRows];
      UNROLL for (int slot = 0; slot < kLaneRows; ++slot) {
        masks[slot] = mask_of_row(own_keys[slot], p.stream + unsigned(part), p.threshold);
      }
      const TileA left = load_a_mk(shared.thin[part] + 16 * t.wave * kThinStride, kThinStride, t.lane);
      UNROLL for (int j = 0; j < kTiles; ++j) {
        TileC product = zero_tile();
        multiply_add(product, left, load_b_kn(shared.a[part] + 16 * j, kWideStride, t.lane));
        add_kept(t, sums.tile[j], product, col + 16 * j, masks);
      }
    }
  }

  barrier();
  GROUP bf16* result = reinterpret_cast<GROUP bf16*>(shared.a);
  UNROLL for (int j = 0; j < kTiles; ++j) {
    UNROLL for (int e = 0; e < kTileValues; e += 2) {
      const int at = (16 * t.wave + row_of(t.lane, slot_of(e))) * kWideStride + 16 * j + column_of(t.lane, e);
      *reinterpret_cast<GROUP unsigned*>(result + at) =
          pack_bf16(sums.tile[j].value[e], sums.tile[j].value[e + 1]);
    }
  }
  barrier();
  UNROLL for (int first = 0; first < kDroppedRows * kDroppedCols / 8; first += THREADS) {
    const int down = (first + t.index) / (kDroppedCols / 8);
    const int across = t.index % (kDroppedCols / 8) * 8;
    const int count = p.cols - col - across;
    if (row + down >= p.rows || count <= 0) continue;
    const Chunk found = load_chunk(result + down * kWideStride + across);
    DEVICE bf16* to = out + (row + down) * p.out_stride + col + across;
    if (p.has_addend == 0 && count >= 8) {
      store_chunk(to, found);
      continue;
    }
    Vec8 vec = to_vec(found);
    if (p.has_addend != 0)
      vec = add_vecs(vec, load_vec(addend + (row + down) * p.addend_stride + col + across, count));
    store_vec(to, vec, count);
  }
}

#endif
