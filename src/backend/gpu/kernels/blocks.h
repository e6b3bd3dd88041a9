#pragma once

// Moving blocks of a matrix between device memory, group memory and tiles.

#include "backend/gpu/kernels/plain_tiles.h"

enum {
  kTileValues = 16 * TILE_ROWS / WAVE,  // in each lane
  // Rows in group memory are an odd multiple of 16 bytes apart, so that eight of them span all the banks.
  kPad = 8,
};

#ifndef HAS_SWIZZLE
#define HAS_SWIZZLE 0
#endif

#ifdef HAS_TWO_TILES
enum { kTilesAtOnce = 2 };
#else
enum { kTilesAtOnce = 1 };
#endif

// Neighbouring tiles of a second factor, as many as the chip multiplies at once.
struct RightTiles {
  TileB tile[kTilesAtOnce];
};

// c[i] += a b.tile[i], for the first `count` that there are.
FUNCTION void multiply_add_across(LOCAL TileC* c, LOCAL const TileA& a, LOCAL const RightTiles& b,
                                  int count) {
#ifdef HAS_TWO_TILES
  if (count > 1) return multiply_add_two(c[0], c[1], a, b.tile[0], b.tile[1]);
#endif
  static_cast<void>(count);
  multiply_add(c[0], a, b.tile[0]);
}

// Some chips read a factor that is stored with k first only two bytes at a time. There, a block may have its
// rows in pairs: a row of twice the length has a word for each column, with the values of an even row and the
// next.
#ifndef HAS_PAIRED_ROWS
#define HAS_PAIRED_ROWS 0
enum { kPairedPad = 0 };
FUNCTION TileA load_a_paired(GROUP const bf16* /*from*/, int /*stride*/, int /*lane*/) { return {}; }
FUNCTION TileB load_b_paired(GROUP const bf16* /*from*/, int /*stride*/, int /*lane*/) { return {}; }
#endif

FUNCTION int paired_stride(int cols) { return 2 * cols + kPairedPad; }
FUNCTION int place_in_pairs(int cols, int row, int col) {
  return row / 2 * paired_stride(cols) + 2 * col + row % 2;
}

// `to` is the place of the upper chunk's first value.
FUNCTION void store_paired(GROUP bf16* to, Chunk upper, Chunk lower) {
  UNROLL for (int part = 0; part < 2; ++part) {
    Chunk pairs;
    UNROLL for (int i = 0; i < 2; ++i) {
      pairs.word[2 * i] = join_low_halves(upper.word[2 * part + i], lower.word[2 * part + i]);
      pairs.word[2 * i + 1] = join_high_halves(upper.word[2 * part + i], lower.word[2 * part + i]);
    }
    store_chunk(to + 8 * part, pairs);
  }
}

// The stride of a block that copy_async fills. With HAS_SWIZZLE, rows of whole 128-byte lines are not padded:
// the chunks of each line are permuted instead.
template <int kCols>
struct Fetched {
  enum { kStride = HAS_SWIZZLE != 0 && kCols % 64 == 0 ? kCols : kCols + kPad };
};

// Where a chunk lies in a block.
FUNCTION int place_in_block(int stride, int row, int col) {
  return row * stride + (HAS_SWIZZLE != 0 && stride % 64 == 0 ? col ^ (row & 7) * 8 : col);
}

// What to load the tile from that lies at `col` in the 16 rows from `rows`.
FUNCTION GROUP const bf16* tile_at(GROUP const bf16* rows, int stride, int col, int lane) {
  if (HAS_SWIZZLE == 0 || stride % 64 != 0) return rows + col;
  return rows + ((col & 63) ^ (lane & 6) * 8) + (col & ~63);
}

FUNCTION TileC zero_tile() {
  TileC c;
  UNROLL for (int e = 0; e < kTileValues; ++e) c.value[e] = 0.0F;
  return c;
}

// How a group's threads share a block's 16-byte chunks: in rounds of whole rows, if that comes out even.
template <int kRows, int kCols>
struct Rounds {
  enum {
    kAcross = kCols / 8,
    kDown = THREADS / kAcross,
    kCount = kRows * kAcross / THREADS,
    kAreEven = THREADS % kAcross == 0 && kRows * kAcross % THREADS == 0,
  };
};

// Where the thread's chunk of a round lies. Eight threads store at a time, and with four chunks in a row they
// span all the banks only if their two rows are four apart.
template <int kCols>
FUNCTION int row_in_round(Thread t) {
  const int row = t.index / (kCols / 8);
  return kCols == 32 ? row / 8 * 8 + row % 2 * 4 + row / 2 % 4 : row;
}

template <int kCols>
FUNCTION int column_in_round(Thread t) {
  return t.index % (kCols / 8) * 8;
}

template <int kCols, int kStride>
FUNCTION int place_in_round(Thread t, int round) {
  const int down = round * (THREADS / (kCols / 8));
  return place_in_block(kStride, row_in_round<kCols>(t) + down % 8, column_in_round<kCols>(t)) +
         down / 8 * 8 * kStride;
}

// A thread's chunks of a block that is aligned and has even rounds. In bytes, so that each costs one
// addition.
struct Source {
  DEVICE const unsigned char* first;
  long between;
  int reach;  // chunks this many rows below the first, or more, are skipped; the others are read whole
};

// With kPaired, the thread takes a pair of rows in every two rounds.
template <int kCols, bool kPaired = false>
FUNCTION Source source_of(Thread t, DEVICE const bf16* from, long stride, int rows, int cols) {
  const int row = row_in_round<kCols>(t) * (kPaired ? 2 : 1);
  const int col = column_in_round<kCols>(t);
  return {reinterpret_cast<DEVICE const unsigned char*>(from + row * stride + col),
          THREADS / (kCols / 8) * stride * 2, col < cols ? rows - row : 0};
}

// One of kParts parts of copy_block.
template <int kRows, int kCols, int kParts, int kStride>
FUNCTION void copy_part(Thread t, GROUP bf16* to, Source from, int part) {
  typedef Rounds<kRows, kCols> R;
  UNROLL for (int round = 0; round < R::kCount; ++round) {
    if (round % kParts == part && round * R::kDown < from.reach)
      copy_async(to + place_in_round<kCols, kStride>(t, round),
                 reinterpret_cast<DEVICE const bf16*>(from.first), 8);
    from.first += from.between;
  }
}

// The same through registers, in two halves, so that work between them hides the wait for device memory.
template <int kRows, int kCols>
struct BlockShare {
  Chunk chunk[Rounds<kRows, kCols>::kCount];
};

// A paired block has all its rows, so a thread reaches all its chunks or none.
template <bool kPaired = false, int kRows, int kCols>
FUNCTION void load_share(LOCAL BlockShare<kRows, kCols>& share, Source from) {
  typedef Rounds<kRows, kCols> R;
  const long row_bytes = long(static_cast<unsigned long>(from.between) / R::kDown);
  UNROLL for (int round = 0; round < R::kCount; ++round) {
    const long back = kPaired && round % 2 != 0 ? from.between - row_bytes : 0;
    if ((kPaired ? 0 : round * R::kDown) < from.reach) share.chunk[round] = load_chunk(from.first - back);
    from.first += from.between;
  }
}

template <bool kPaired = false, int kRows, int kCols>
FUNCTION void store_share(Thread t, GROUP bf16* to, LOCAL const BlockShare<kRows, kCols>& share, int reach) {
  typedef Rounds<kRows, kCols> R;
  if (kPaired) {
    to += row_in_round<kCols>(t) * paired_stride(kCols) + 2 * column_in_round<kCols>(t);
    UNROLL for (int round = 1; round < R::kCount; round += 2) {
      if (reach > 0)
        store_paired(to + round / 2 * R::kDown * paired_stride(kCols), share.chunk[round - 1],
                     share.chunk[round]);
    }
    return;
  }
  to += row_in_round<kCols>(t) * (kCols + kPad) + column_in_round<kCols>(t);
  UNROLL for (int round = 0; round < R::kCount; ++round) {
    if (round * R::kDown < reach) store_chunk(to + round * R::kDown * (kCols + kPad), share.chunk[round]);
  }
}

// The whole group starts to copy a kRows x kCols block to rows of kStride. What lies beyond `rows` or
// `cols` is not read, and arrives as zero. kAligned promises that the source's rows start on 16 bytes.
template <int kRows, int kCols, bool kAligned, int kStride = kCols + kPad>
FUNCTION void copy_block(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows, int cols) {
  if (kAligned && Rounds<kRows, kCols>::kAreEven != 0 && rows >= kRows && cols >= kCols) {
    Source source = source_of<kCols>(t, from, stride, kRows, kCols);
    source.reach = kRows;  // as a constant
    return copy_part<kRows, kCols, 1, kStride>(t, to, source, 0);
  }
  enum { kAcross = kCols / 8, kChunks = kRows * kAcross };
  NO_UNROLL for (int chunk = t.index; chunk < kChunks; chunk += THREADS) {
    const int row = chunk / kAcross;
    const int col = chunk % kAcross * 8;
    const int count = row < rows ? larger(0, smaller(8, cols - col)) : 0;
    DEVICE const bf16* source = count > 0 ? from + row * stride + col : from;
    if (kAligned) {
      copy_async(to + place_in_block(kStride, row, col), source, count);
    } else {
      store_chunk(to + place_in_block(kStride, row, col), load_ragged_chunk(source, count));
    }
  }
}

// The same for aligned rows, in pairs.
template <int kRows, int kCols>
FUNCTION void copy_paired_block(Thread t, GROUP bf16* to, DEVICE const bf16* from, long stride, int rows,
                                int cols) {
  enum { kAcross = kCols / 8 };
  NO_UNROLL for (int pair = t.index; pair < kRows / 2 * kAcross; pair += THREADS) {
    const int row = pair / kAcross * 2;
    const int col = pair % kAcross * 8;
    DEVICE const bf16* upper = from + row * stride + col;
    store_paired(to + place_in_pairs(kCols, row, col), fetch_vec(upper, row < rows ? cols - col : 0),
                 fetch_vec(upper + stride, row + 1 < rows ? cols - col : 0));
  }
}

// A wave's tile straight from device memory: zero beyond `rows` and `cols`. kEven promises that `from`,
// `stride` and `cols` are even, so that values move in pairs.
template <bool kEven>
FUNCTION TileC load_tile(DEVICE const bf16* from, long stride, int rows, int cols, int lane) {
  TileC c = zero_tile();
  UNROLL for (int e = 0; e < kTileValues; e += 2) {
    const int row = row_of(lane, slot_of(e));
    const int col = column_of(lane, e);
    if (row >= rows || col >= cols) continue;
    DEVICE const bf16* at = from + row * stride + col;
    const unsigned pair = kEven ? *reinterpret_cast<DEVICE const unsigned*>(at)
                                : load_ragged_chunk(at, smaller(2, cols - col)).word[0];
    c.value[e] = low_half(pair);
    c.value[e + 1] = high_half(pair);
  }
  return c;
}

template <bool kEven>
FUNCTION void store_tile(DEVICE bf16* to, long stride, int rows, int cols, int lane, LOCAL const TileC& c) {
  UNROLL for (int e = 0; e < kTileValues; e += 2) {
    const int row = row_of(lane, slot_of(e));
    const int col = column_of(lane, e);
    if (row >= rows || col >= cols) continue;
    DEVICE bf16* at = to + row * stride + col;
    const unsigned pair = pack_bf16(c.value[e], c.value[e + 1]);
    if (kEven) {
      *reinterpret_cast<DEVICE unsigned*>(at) = pair;
    } else {
      at[0] = bf16(pair);
      if (col + 1 < cols) at[1] = bf16(pair >> 16);
    }
  }
}
