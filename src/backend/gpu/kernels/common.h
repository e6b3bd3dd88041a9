#pragma once

// Every kernel's text has this file. It adds to the vendor's prelude: thread indices, bf16, vectors of eight
// values and reductions.

#define ON_GPU  // launchers include a kernel's file too, for the scalars that come before `#ifdef ON_GPU`
#define UNPACK(...) __VA_ARGS__
#define LOG2_E 1.4426950408889634F
#define LN_2 0.6931471805599453F
// Below any score or logit, yet finite, so that differences of such values are never NaN.
#define VERY_NEGATIVE (-1e38F)

// A launcher may ask for lower or deeper tiles than 16 x 16, where the prelude has them.
#ifndef TILE_ROWS
#define TILE_ROWS 16
#endif
#ifndef TILE_DEPTH
#define TILE_DEPTH 16
#endif

enum { kWaves = THREADS / WAVE };
static_assert(kWaves * WAVE == THREADS, "a group is made of whole waves");

struct Thread {
  int index;  // in its group
  int lane;   // in its wave
  int wave;   // in its group
  int group_x, group_y, group_z;
};

FUNCTION Thread make_thread(unsigned index, unsigned x, unsigned y, unsigned z) {
  return {int(index), int(index % WAVE), int(index / WAVE), int(x), int(y), int(z)};
}

FUNCTION int smaller(int a, int b) { return a < b ? a : b; }
FUNCTION int larger(int a, int b) { return a > b ? a : b; }
FUNCTION int ceil_div(int a, int b) { return (a + b - 1) / b; }
FUNCTION float exponential(float x) { return power_of_two(x * LOG2_E); }

FUNCTION float low_half(unsigned pair) { return as_float(pair << 16); }
FUNCTION float high_half(unsigned pair) { return as_float(pair & 0xffff0000U); }
FUNCTION float value_in(LOCAL const unsigned* pairs, int i) {
  return i % 2 == 0 ? low_half(pairs[i / 2]) : high_half(pairs[i / 2]);
}

#ifndef HAS_JOIN_HALVES
FUNCTION unsigned join_high_halves(unsigned low, unsigned high) { return (low >> 16) | (high & 0xffff0000U); }
FUNCTION unsigned join_low_halves(unsigned low, unsigned high) { return (low & 0xffffU) | (high << 16); }
#endif

#ifdef HAS_PACK_BF16
FUNCTION unsigned pack_factors(float low, float high) { return pack_bf16(low, high); }
#else
// To nearest, ties to even, in the upper 16 bits.
FUNCTION unsigned round_to_bf16(float value) {
  const unsigned bits = as_bits(value);
  return value != value ? 0x7fc00000U : bits + 0x7fffU + ((bits >> 16) & 1U);
}

FUNCTION unsigned pack_bf16(float low, float high) {
  return join_high_halves(round_to_bf16(low), round_to_bf16(high));
}

// Half of bf16's last place is added as a float, so that infinity and NaN stay what they are with no test.
FUNCTION unsigned round_factor(float value) {
  return as_bits(value + as_float(as_bits(value) & 0xff800000U) * 0.00390625F);
}

// As pack_bf16 in half the instructions, but with ties away from zero. For factors that are never stored.
FUNCTION unsigned pack_factors(float low, float high) {
  return join_high_halves(round_factor(low), round_factor(high));
}
#endif

#ifndef HAS_FROM_F16
// Of the low 16 bits. It makes no subnormal float on the way, since some chips flush those.
FUNCTION float from_f16(unsigned bits) {
  const unsigned size = bits & 0x7fffU;
  const unsigned normal = (size << 13) + ((size >= 0x7c00U ? 224U : 112U) << 23);
  const unsigned magnitude = size < 0x400U ? as_bits(float(size) * 5.9604644775390625e-8F) : normal;
  return as_float(magnitude | ((bits & 0x8000U) << 16));
}
#endif

// Byte i of a word, which is below 128, as a float that is kByteBias more.
#ifdef HAS_PLACE_BYTE
enum { kByteBias = 128 };
FUNCTION float biased_byte(unsigned word, int i) { return as_float(place_byte(word, i, 0x43000000U, 2)); }
#else
enum { kByteBias = 0 };
FUNCTION unsigned place_byte(unsigned word, int i, unsigned into, int place) {
  return into | (((word >> (8 * i)) & 0xffU) << (8 * place));
}
FUNCTION float biased_byte(unsigned word, int i) { return float(place_byte(word, i, 0U, 0)); }
#endif

// Byte i as a signed number, by way of 2^23 + 128 + the number, which is faster than a conversion.
FUNCTION float signed_byte(unsigned word, int i) {
  return as_float(place_byte(word ^ 0x80808080U, i, 0x4b000000U, 0)) - 8388736.0F;
}

#ifndef HAS_SAME_IN_WAVE
FUNCTION int same_in_wave(int value) { return value; }
#endif

#ifndef HAS_PREFETCH
FUNCTION void prefetch(DEVICE const void* /*address*/) {}
#endif

#ifndef HAS_STREAMING
FUNCTION Chunk load_streaming(DEVICE const bf16* from) { return load_chunk(from); }
FUNCTION void store_streaming(DEVICE bf16* to, Chunk chunk) { store_chunk(to, chunk); }
#endif

FUNCTION float load_one(DEVICE const float* from) { return *from; }
FUNCTION float load_one(DEVICE const bf16* from) { return low_half(*from); }
FUNCTION void store_one(DEVICE float* to, float value) { *to = value; }
FUNCTION void store_one(DEVICE bf16* to, float value) { *to = bf16(pack_bf16(value, 0.0F)); }

FUNCTION Chunk empty_chunk() { return {{0U, 0U, 0U, 0U}}; }

// The first `count` of eight values, then zeros. `from` needs no alignment.
FUNCTION Chunk load_ragged_chunk(DEVICE const bf16* from, int count) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned low = 2 * i < count ? from[2 * i] : 0U;
    const unsigned high = 2 * i + 1 < count ? from[2 * i + 1] : 0U;
    chunk.word[i] = low | (high << 16);
  }
  return chunk;
}

#ifndef HAS_ASYNC_COPY
FUNCTION void copy_async(GROUP bf16* to, DEVICE const bf16* from, int count) {
  store_chunk(to, count == 8 ? load_chunk(from) : load_ragged_chunk(from, count));
}

FUNCTION void commit_copies() {}

template <int kPending>
FUNCTION void wait_for_copies() {}
#endif

// Eight adjacent values of a row. With a `count` of eight or more they move 16 bytes at a time, and must be
// aligned. With less, only that many are touched, at any address, and the rest read as zero.
struct Vec8 {
  float value[8];
};

FUNCTION Vec8 zero_vec() {
  Vec8 vec;
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = 0.0F;
  return vec;
}

// A vector of bf16 as it lies in memory. A load stalls a thread only where its value is used, so kernels
// fetch all that they can before they convert any.
FUNCTION Chunk fetch_vec(DEVICE const bf16* from, long count) {
  return count >= 8 ? load_chunk(from) : load_ragged_chunk(from, int(count));
}

FUNCTION Vec8 to_vec(Chunk chunk) {
  Vec8 vec;
  UNROLL for (int i = 0; i < 4; ++i) {
    vec.value[2 * i] = low_half(chunk.word[i]);
    vec.value[2 * i + 1] = high_half(chunk.word[i]);
  }
  return vec;
}

FUNCTION Chunk pack_vec(Vec8 vec) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) chunk.word[i] = pack_bf16(vec.value[2 * i], vec.value[2 * i + 1]);
  return chunk;
}

FUNCTION Vec8 load_vec(DEVICE const bf16* from, long count) { return to_vec(fetch_vec(from, count)); }

FUNCTION Vec8 to_vec(Chunk first, Chunk second) {
  Vec8 vec;
  UNROLL for (int i = 0; i < 4; ++i) {
    vec.value[i] = as_float(first.word[i]);
    vec.value[4 + i] = as_float(second.word[i]);
  }
  return vec;
}

FUNCTION Vec8 load_vec(DEVICE const float* from, long count) {
  if (count >= 8) return to_vec(load_chunk(from), load_chunk(from + 4));
  Vec8 vec;
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = i < count ? from[i] : 0.0F;
  return vec;
}

template <typename Value>
FUNCTION void store_ragged_vec(DEVICE Value* to, Vec8 vec, int count) {
  UNROLL for (int i = 0; i < 8; ++i) {
    if (i < count) store_one(to + i, vec.value[i]);
  }
}

FUNCTION void store_vec(DEVICE bf16* to, Vec8 vec, long count) {
  if (count < 8) return store_ragged_vec(to, vec, int(count));
  store_chunk(to, pack_vec(vec));
}

// The same for values that will have left the cache before they are read.
FUNCTION void stream_vec(DEVICE bf16* to, Vec8 vec, long count) {
  if (count < 8) return store_ragged_vec(to, vec, int(count));
  store_streaming(to, pack_vec(vec));
}

FUNCTION void store_vec(DEVICE float* to, Vec8 vec, long count) {
  if (count < 8) return store_ragged_vec(to, vec, int(count));
  UNROLL for (int part = 0; part < 2; ++part) {
    Chunk chunk;
    UNROLL for (int i = 0; i < 4; ++i) chunk.word[i] = as_bits(vec.value[4 * part + i]);
    store_chunk(to + 4 * part, chunk);
  }
}

FUNCTION Vec8 add_vecs(Vec8 a, Vec8 b) {
  UNROLL for (int i = 0; i < 8; ++i) a.value[i] += b.value[i];
  return a;
}

FUNCTION Vec8 multiply_vecs(Vec8 a, Vec8 b) {
  UNROLL for (int i = 0; i < 8; ++i) a.value[i] *= b.value[i];
  return a;
}

FUNCTION float dot_vecs(Vec8 a, Vec8 b) {
  float sum = 0.0F;
  UNROLL for (int i = 0; i < 8; ++i) sum += a.value[i] * b.value[i];
  return sum;
}

FUNCTION Vec8 scale_vec(Vec8 vec, float factor) {
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] *= factor;
  return vec;
}

// to = scale * vector, or to += scale * vector.
template <typename Value>
FUNCTION void store_scaled_vec(DEVICE Value* to, Vec8 vec, long count, float scale, int accumulate) {
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] *= scale;
  store_vec(to, accumulate != 0 ? add_vecs(vec, load_vec(to, count)) : vec, count);
}

#ifndef HAS_RECIPROCAL
// 1 / x to 7 parts in a million, for x from 1 to 2^125. Subtracting the bits is within 5.1%, and each of
// Newton's steps squares the error. A division has a branch, which keeps the work on neighbouring values from
// overlapping.
FUNCTION float reciprocal(float x) {
  float y = as_float(0x7ef311c7U - as_bits(x));
  UNROLL for (int step = 0; step < 2; ++step) y += y * (1.0F - x * y);
  return y;
}
#endif

// Element-wise kernels give each thread one vector. Threads past the end get a row past the last.
struct Place {
  long row, col;
  long count;  // values from `col` to the end of the row
};

FUNCTION long index_in_grid(Thread t) { return long(t.group_x) * THREADS + t.index; }

// A thread's place where each row takes `across` threads. Dividing 64 bits takes several times as long as 32,
// and few grids need it.
struct GridPlace {
  long row;
  int in_row;
};

FUNCTION GridPlace place_of_index(long index, int across) {
  const long row = index >> 32 == 0 ? long(unsigned(index) / unsigned(across)) : index / across;
  return {row, int(unsigned(index) - unsigned(row) * unsigned(across))};
}

FUNCTION GridPlace place_in_grid(Thread t, int across) { return place_of_index(index_in_grid(t), across); }

FUNCTION Place place_of_vec(Thread t, long cols) {
  const GridPlace at = place_in_grid(t, int((cols + 7) >> 3));
  return {at.row, 8L * at.in_row, cols - 8L * at.in_row};
}

// Group memory for the reductions below. Every thread of the group calls them, and all get the same bits.
struct Reduction {
  float of_wave[kWaves];
};

FUNCTION void share_among_waves(Thread t, GROUP Reduction& shared, float x) {
  barrier();  // the last reduction has been read
  if (t.lane == 0) shared.of_wave[t.wave] = x;
  barrier();
}

FUNCTION float group_sum(Thread t, GROUP Reduction& shared, float x) {
  UNROLL for (int mask = WAVE / 2; mask > 0; mask /= 2) x += shuffle_xor(x, mask);
  if (kWaves == 1) return x;
  share_among_waves(t, shared, x);
  x = 0.0F;
  UNROLL for (int wave = 0; wave < kWaves; ++wave) x += shared.of_wave[wave];
  return x;
}

FUNCTION float group_maximum(Thread t, GROUP Reduction& shared, float x) {
  UNROLL for (int mask = WAVE / 2; mask > 0; mask /= 2) x = maximum(x, shuffle_xor(x, mask));
  share_among_waves(t, shared, x);
  UNROLL for (int wave = 0; wave < kWaves; ++wave) x = maximum(x, shared.of_wave[wave]);
  return x;
}
