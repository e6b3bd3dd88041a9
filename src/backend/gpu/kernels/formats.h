#pragma once

// How kernels read each weight type: the matrices of quant/quantized.h, and GGUF's in the planes of
// gguf_planes.h. A type's Format names a coding and a scaling. Those are empty structs that select among the
// overloads here, whose `C` is a Codes of codes.h.

// Kernels know GGUF's types by ggml's ids, and the others by these. Both kinds of NF4 are one, and so are all
// the types of quant/affine.h that have b bits, as kAffine + b.
enum { kAffine = 90, kDense = 100, kNf4, kInt8, kFp8 };

// Where the parts of a quantised matrix are, in bytes. quant/quantized.h and gguf_planes.h give their
// meaning.
struct CodesParams {
  long row_length;  // codes from the start of one row to the next
  long high;
  long scale_codes;
  long scales;  // in NF4, of each group of blocks if `nested`
  long tables;
  int nested;
  float one;
  int group_shift;  // an affine type's group has 2^group_shift vectors
  int bf16_scales;  // or else f16
};

#ifdef ON_GPU

enum { kValuesAt = 0, kScaleValuesAt = 16, kScaleOffsetAt = 272, kCodeBlock = 64, kGroupShift = 8 };

// A vector of eight codes, counted from the matrix's start, and its row.
struct CodePlace {
  unsigned vec, row;
};

template <typename Value>
FUNCTION unsigned read_plane(DEVICE const unsigned char* plane, unsigned index) {
  return reinterpret_cast<DEVICE const Value*>(plane)[index];
}

// Which of the four vectors of 32 values this one is.
template <typename C>
FUNCTION unsigned place_in_quartet(LOCAL const C& codes, int vec) {
  return (C::kCount >= 4 ? unsigned(vec) : codes.first + vec) % 4;
}

// Which 32 of a block of 256 values a vector is in, and which 16.
template <typename C>
FUNCTION unsigned eighth_of(LOCAL const C& codes, int vec) {
  return (codes.first / 4 + vec / 4) % 8;
}
template <typename C>
FUNCTION unsigned sixteenth_of(LOCAL const C& codes, int vec) {
  return 2 * eighth_of(codes, vec) + place_in_quartet(codes, vec) / 2;
}

// With two bits of each value in the first plane: the word that a vector shares with its neighbour.
template <typename C>
FUNCTION unsigned word_of_pair(LOCAL const C& codes, int vec) {
  const unsigned first = codes.word[vec / 4 * 2];
  const unsigned second = codes.word[vec / 4 * 2 + 1];
  return place_in_quartet(codes, vec) < 2 ? first : second;
}

// Each of the low four bits, in a byte of its own.
FUNCTION unsigned bits_to_bytes(unsigned bits) { return ((bits & 15U) * 0x00204081U) & 0x01010101U; }

// A coding has kBits of each value in the first plane, and kHighBits in the second. With fewer than four, a
// Codes has the words of whole quartets of vectors. read_code() gives value i of a vector before its scale,
// plus kBias.

struct Bf16Values {
  enum { kBits = 16, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(Bf16Values, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  return value_in(codes.word + 4 * vec, i);
}

template <typename C>
FUNCTION unsigned word_of_byte(LOCAL const C& codes, int vec, int i) {
  const unsigned low = codes.word[2 * vec];
  const unsigned high = codes.word[2 * vec + 1];
  return i < 4 ? low : high;
}

struct SignedBytes {
  enum { kBits = 8, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(SignedBytes, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  return signed_byte(word_of_byte(codes, vec, i), i % 4);
}

struct UnsignedBytes {
  enum { kBits = 8, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(UnsignedBytes, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  return as_float(place_byte(word_of_byte(codes, vec, i), i % 4, 0x4b000000U, 0)) - 8388608.0F;  // 2^23
}

// FP8's codes with their fields moved to an f16's, which makes them 256 times too small. A word makes two
// pairs: of its even bytes, and of its odd ones.
struct E4M3Codes {
  enum { kBits = 8, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(E4M3Codes, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned tops = word_of_byte(codes, vec, i) << (i % 2 == 0 ? 8 : 0);
  const unsigned pair = ((tops >> 1) & 0x3f803f80U) | (tops & 0x80008000U);
  return from_f16(pair >> (i % 4 / 2 * 16));
}

struct Nf4Codes {
  enum { kBits = 4, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(Nf4Codes, GROUP const float* tables, LOCAL const C& codes, int vec, int i) {
#ifdef HAS_PLACE_BYTE
  const unsigned offsets =
      (i % 2 == 0 ? codes.word[vec] >> 2 : codes.word[vec] << 2) & 0x3c3c3c3cU;  // in bytes
  GROUP const unsigned char* values = reinterpret_cast<GROUP const unsigned char*>(tables + kValuesAt);
  return *reinterpret_cast<GROUP const float*>(values + place_byte(offsets, i / 2, codes.tables_at, 0));
#else
  tables += kValuesAt + codes.tables_at / 4;
  return tables[(codes.word[vec] >> (4 * (i ^ 1))) & 15U];
#endif
}

// Unsigned codes of kLow (2 or 4) and kHigh bits, of which kZero stands for 0. kInOrder says that bit j of a
// word of high bits is value j's, as in Q5_0, instead of packed as gguf_planes.h describes.
template <int kLow, int kHigh, int kZero, bool kInOrder = false>
struct Packed {
  enum { kBits = kLow, kHighBits = kHigh, kBias = kByteBias + kZero };
};
template <int kLow, int kHigh, int kZero, bool kInOrder, typename C>
FUNCTION float read_code(Packed<kLow, kHigh, kZero, kInOrder>, GROUP const float*, LOCAL const C& codes,
                         int vec, int i) {
  const unsigned quad = 2 * place_in_quartet(codes, vec) + i / 4;
  unsigned four = kLow == 4 ? (codes.word[vec] >> (i / 4 * 4)) & 0x0f0f0f0fU
                            : (word_of_pair(codes, vec) >> (quad % 4 * 2)) & 0x03030303U;
  const unsigned high = codes.high[vec * kHigh / 4];
  if (kInOrder) four |= bits_to_bytes(high >> (4 * quad)) << kLow;
  if (!kInOrder)
    four |= ((high >> (quad % (kHigh == 2 ? 4 : 8) * kHigh)) & (0x01010101U * ((1U << kHigh) - 1))) << kLow;
  return biased_byte(four, i % 4);
}

// Where shifts are slow, a code of four bits is masked where it lies in half of a word. That leaves it
// 2^shift_of_code() times too large, which a kernel makes up for in what it multiplies. Other codings are
// read as usual.
template <typename Coding>
struct InPlace {
  enum { kIsMasked = 0, kBias = Coding::kBias };
};
template <int kZero>
struct InPlace<Packed<4, 0, kZero>> {
  enum { kIsMasked = 1, kBias = kZero };
};

template <typename Coding>
FUNCTION int shift_of_code(int i) {
  return InPlace<Coding>::kIsMasked != 0 ? i % 2 * 8 + i / 4 * 4 : 0;
}

template <typename Coding, typename C>
FUNCTION float read_code_in_place(GROUP const float* tables, LOCAL const C& codes, int vec, int i) {
  if (InPlace<Coding>::kIsMasked == 0) return read_code(Coding(), tables, codes, vec, i);
  LOCAL const unsigned* words = codes.word;
  return float(static_cast<unsigned short>(words[vec] >> (i % 4 / 2 * 16)) &
               (15U << shift_of_code<Coding>(i)));
}

// Four magnitudes below 64, one in each byte, as kSignedZero plus or minus each. `signs` has 1 in the bytes
// of the negative ones.
enum { kSignedZero = 64 };
FUNCTION unsigned with_signs(unsigned magnitudes, unsigned signs) {
  return ((magnitudes | 0x40404040U) ^ (signs * 0x7fU)) + signs;
}

// MXFP4's E2M1, doubled: the magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12.
struct E2M1Codes {
  enum { kBits = 4, kHighBits = 0, kBias = kByteBias + kSignedZero };
};
template <typename C>
FUNCTION float read_code(E2M1Codes, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned word = codes.word[vec];
  const unsigned beyond_four = word & (((word >> 2) & 0x11111111U) * 3U);
  const unsigned magnitudes = (word & 0x77777777U) + beyond_four + (beyond_four & (beyond_four << 1));
  const int shift = i / 4 * 4;
  return biased_byte(with_signs((magnitudes >> shift) & 0x0f0f0f0fU, (word >> (shift + 3)) & 0x01010101U),
                     i % 4);
}

// A scaling has kScalesIn32 scales for 32 values. Its load_scales() fills Codes::scale, of which read_scale()
// makes a vector's Scale. prefetch_scales() asks the cache for what a vector's scale is made of.

// A value is its code times `factor`, less `minimum`.
struct Scale {
  float factor, minimum;
};

// Gives the first slots of Codes::scale one Value for each 32 values, from the plane's `first` on.
template <typename Value, typename C>
FUNCTION void load_by_quartet(DEVICE const unsigned char* plane, unsigned first, LOCAL C& codes) {
  UNROLL for (int i = 0; i < C::kQuartets; ++i) codes.scale[i] = read_plane<Value>(plane, first + i);
}

struct RowScales {
  enum { kScalesIn32 = 1, kHasMinimum = 0 };
};
template <typename C>
FUNCTION void load_scales(RowScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  codes.scale[0] = read_plane<unsigned>(matrix + p.scales, at.row);
}
template <typename C>
FUNCTION Scale read_scale(RowScales, CodesParams, GROUP const float*, LOCAL const C& codes, int) {
  return {as_float(codes.scale[0]), 0.0F};
}
FUNCTION void prefetch_scales(RowScales, CodesParams, DEVICE const unsigned char*, long) {}

// A kernel may keep only NF4's 16 values in group memory. It then reads the scales' table where it lies.
#ifndef HOLDS_SCALE_TABLE
#define HOLDS_SCALE_TABLE 1
#endif

struct Nf4Scales {
  enum { kScalesIn32 = 1, kHasMinimum = 0 };
};
template <typename C>
FUNCTION void load_scales(Nf4Scales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  const unsigned block = at.vec / (kCodeBlock / 8);
  codes.scale[0] = read_plane<unsigned>(matrix + p.scales, block >> (p.nested != 0 ? kGroupShift : 0));
  codes.scale[1] = read_plane<unsigned char>(matrix + p.scale_codes, block);
  if (HOLDS_SCALE_TABLE != 0) return;
  codes.scale[2] = read_plane<unsigned>(matrix + p.tables, kScaleValuesAt + codes.scale[1]);
  codes.scale[3] = read_plane<unsigned>(matrix + p.tables, kScaleOffsetAt);
}
// A compiler may fuse a product into the sum that follows it. This leaves it a product by one to fuse, which
// it cannot know of and which is exact, so the first product is rounded as on the host.
template <typename C>
FUNCTION Scale read_scale(Nf4Scales, CodesParams p, GROUP const float* tables, LOCAL const C& codes, int) {
  tables += codes.tables_at / 4;
  const float stored = as_float(codes.scale[0]);
  const bool held = HOLDS_SCALE_TABLE != 0;
  const float product = (held ? tables[kScaleValuesAt + codes.scale[1]] : as_float(codes.scale[2])) * stored;
  const float sum = product * p.one + (held ? tables[kScaleOffsetAt] : as_float(codes.scale[3]));
  return {p.nested != 0 ? sum : stored, 0.0F};
}
FUNCTION void prefetch_scales(Nf4Scales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scale_codes + (vec >> 3));
  prefetch(matrix + p.scales + (vec >> (p.nested != 0 ? 9 : 1)));
}

// An f16 for each 32 values.
struct F16Scales {
  enum { kScalesIn32 = 1, kHasMinimum = 0 };
};
template <typename C>
FUNCTION void load_scales(F16Scales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned short>(matrix + p.scales, at.vec / 4, codes);
}
template <typename C>
FUNCTION Scale read_scale(F16Scales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return {from_f16(codes.scale[vec / 4]), 0.0F};
}
FUNCTION void prefetch_scales(F16Scales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scales + (vec >> 1));
}

// An f32 for each 128 values, which makes up for E4M3Codes' factor.
struct Fp8Scales {
  enum { kScalesIn32 = 1, kHasMinimum = 0 };
};
template <typename C>
FUNCTION void load_scales(Fp8Scales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  codes.scale[0] = read_plane<unsigned>(matrix + p.scales, at.vec / 16);
}
template <typename C>
FUNCTION Scale read_scale(Fp8Scales, CodesParams, GROUP const float*, LOCAL const C& codes, int) {
  return {as_float(codes.scale[0]) * 256.0F, 0.0F};
}
FUNCTION void prefetch_scales(Fp8Scales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scales + (vec >> 2));
}

// A scale and a bias for each group. The group's size and their type are scalars, which saves many kernels.
struct AffineScales {
  enum { kScalesIn32 = 1, kHasMinimum = 1 };
};
template <typename C>
FUNCTION void load_scales(AffineScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  UNROLL for (int i = 0; i < C::kQuartets; ++i) codes.scale[i] =
      read_plane<unsigned>(matrix + p.scales, (at.vec + 4 * i) >> p.group_shift);
}
template <typename C>
FUNCTION Scale read_scale(AffineScales, CodesParams p, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned pair = codes.scale[vec / 4];
  const bool wide = p.bf16_scales != 0;
  return {wide ? low_half(pair) : from_f16(pair), -(wide ? high_half(pair) : from_f16(pair >> 16))};
}
FUNCTION void prefetch_scales(AffineScales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scales + (vec >> p.group_shift) * 4);
}

// A byte for each 32 values, which stands for 2^(byte - 128).
struct PowerScales {
  enum { kScalesIn32 = 1, kHasMinimum = 0 };
};
template <typename C>
FUNCTION void load_scales(PowerScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned char>(matrix + p.scales, at.vec / 4, codes);
}
template <typename C>
FUNCTION Scale read_scale(PowerScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned exponent = codes.scale[vec / 4];
  return {as_float(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23), 0.0F};
}
FUNCTION void prefetch_scales(PowerScales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scales + (vec >> 2));
}

// Two f16 for a block of 256, and a factor and a minimum of six bits for each eighth of it.
struct Q4KScales {
  enum { kScalesIn32 = 1, kHasMinimum = 1 };
};
template <typename C>
FUNCTION void load_scales(Q4KScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  const Chunk head = load_chunk(matrix + p.scales + long(at.vec / 32) * 16);
  UNROLL for (int i = 0; i < 4; ++i) codes.scale[i] = head.word[i];
}
template <typename C>
FUNCTION Scale read_scale(Q4KScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned halves = codes.scale[0], first = codes.scale[1], second = codes.scale[2],
                 third = codes.scale[3];
  const unsigned eighth = eighth_of(codes, vec);
  const unsigned factors = eighth < 4 ? first : (third & 0x0f0f0f0fU) | ((first >> 2) & 0x30303030U);
  const unsigned minima = eighth < 4 ? second : ((third >> 4) & 0x0f0f0f0fU) | ((second >> 2) & 0x30303030U);
  const unsigned shift = eighth % 4 * 8;
  return {from_f16(halves) * float((factors >> shift) & 63U),
          from_f16(halves >> 16) * float((minima >> shift) & 63U)};
}
FUNCTION void prefetch_scales(Q4KScales, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  prefetch(matrix + p.scales + (vec >> 1));
}

// The scalings that follow are of blocks of 256, which have kPartBytes in the plane of scale codes and
// kScaleBytes in that of scales. Where the latter is one f16, it goes to slot 2.
template <typename Scaling>
FUNCTION void prefetch_scales(Scaling, CodesParams p, DEVICE const unsigned char* matrix, long vec) {
  if (Scaling::kPartBytes != 0) prefetch(matrix + p.scale_codes + (vec >> 5) * Scaling::kPartBytes);
  prefetch(matrix + p.scales + (vec >> 5) * Scaling::kScaleBytes);
}

template <typename C>
FUNCTION void load_block_scale(CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                               LOCAL C& codes) {
  codes.scale[2] = read_plane<unsigned short>(matrix + p.scales, at.vec / 32);
}

// Two f16 for the block, and a factor and a minimum of four bits for each 16 values.
struct Q2KScales {
  enum { kScalesIn32 = 2, kHasMinimum = 1, kPartBytes = 16, kScaleBytes = 4 };
};
template <typename C>
FUNCTION void load_scales(Q2KScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned short>(matrix + p.scale_codes, at.vec / 4, codes);
  codes.scale[2] = read_plane<unsigned>(matrix + p.scales, at.vec / 32);
}
template <typename C>
FUNCTION Scale read_scale(Q2KScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned part = codes.scale[vec / 4] >> (place_in_quartet(codes, vec) / 2 * 8);
  return {from_f16(codes.scale[2]) * float(part & 15U),
          from_f16(codes.scale[2] >> 16) * float((part >> 4) & 15U)};
}

// The f16 in the low half of `scale`, times a number of four and two bits less 32.
FUNCTION Scale six_bit_scale(unsigned scale, unsigned low, unsigned high) {
  return {from_f16(scale) * float(int((low & 15U) | (high & 3U) << 4) - 32), 0.0F};
}

// An f16 for the block, and six bits for each 16 values.
struct Q3KScales {
  enum { kScalesIn32 = 2, kHasMinimum = 0, kPartBytes = 12, kScaleBytes = 2 };
};
template <typename C>
FUNCTION void load_scales(Q3KScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  codes.scale[0] = read_plane<unsigned>(matrix + p.scale_codes, at.vec / 32 * 3 + at.vec / 8 % 2);
  codes.scale[1] = read_plane<unsigned>(matrix + p.scale_codes, at.vec / 32 * 3 + 2);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION Scale read_scale(Q3KScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned part = sixteenth_of(codes, vec);
  return six_bit_scale(codes.scale[2], codes.scale[0] >> (part % 4 * 8 + part / 8 * 4),
                       codes.scale[1] >> (part % 4 * 8 + part / 4 * 2));
}

// An f16 for the block, and a signed byte for each 16 values.
struct Q6KScales {
  enum { kScalesIn32 = 2, kHasMinimum = 0, kPartBytes = 16, kScaleBytes = 2 };
};
template <typename C>
FUNCTION void load_scales(Q6KScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned short>(matrix + p.scale_codes, at.vec / 4, codes);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION Scale read_scale(Q6KScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned code = codes.scale[vec / 4] >> (place_in_quartet(codes, vec) / 2 * 8);
  return {from_f16(codes.scale[2]) * float(int(code << 24) >> 24), 0.0F};
}

// kRows is how many rows project_lanes.h takes in a step for one token: as many as keep two steps' codes, and
// the inputs, in 128 registers.
template <typename CodingOfType, typename ScalingOfType, int kRows = 2>
struct Parts {
  typedef CodingOfType Coding;
  typedef ScalingOfType Scaling;
  enum { kBits = Coding::kBits, kHighBits = Coding::kHighBits, kBias = Coding::kBias };
  enum { kScalesIn32 = Scaling::kScalesIn32, kHasMinimum = Scaling::kHasMinimum, kStepRows = kRows };
};

enum { kQ40 = 2, kQ50 = 6, kQ80 = 8, kQ2K = 10, kQ3K = 11, kQ4K = 12, kQ5K = 13, kQ6K = 14, kMxfp4 = 39 };

// clang-format off
template <int kType> struct FormatOf;  // iq_formats.h has more
template <> struct FormatOf<kDense> { typedef Parts<Bf16Values, RowScales> Is; };  // its scales are never loaded
template <> struct FormatOf<kNf4>   { typedef Parts<Nf4Codes, Nf4Scales, 4> Is; };
template <> struct FormatOf<kInt8>  { typedef Parts<SignedBytes, RowScales> Is; };
template <> struct FormatOf<kFp8>   { typedef Parts<E4M3Codes, Fp8Scales> Is; };
template <> struct FormatOf<kQ80>   { typedef Parts<SignedBytes, F16Scales> Is; };
template <> struct FormatOf<kQ40>   { typedef Parts<Packed<4, 0, 8>, F16Scales> Is; };
template <> struct FormatOf<kQ50>   { typedef Parts<Packed<4, 1, 16, true>, F16Scales> Is; };
template <> struct FormatOf<kQ2K>   { typedef Parts<Packed<2, 0, 0>, Q2KScales> Is; };
template <> struct FormatOf<kQ3K>   { typedef Parts<Packed<2, 1, 4>, Q3KScales> Is; };
template <> struct FormatOf<kQ4K>   { typedef Parts<Packed<4, 0, 0>, Q4KScales, 4> Is; };
template <> struct FormatOf<kQ5K>   { typedef Parts<Packed<4, 1, 0>, Q4KScales> Is; };
template <> struct FormatOf<kQ6K>   { typedef Parts<Packed<4, 2, 32>, Q6KScales> Is; };
template <> struct FormatOf<kMxfp4> { typedef Parts<E2M1Codes, PowerScales, 4> Is; };
template <> struct FormatOf<kAffine + 2> { typedef Parts<Packed<2, 0, 0>, AffineScales> Is; };
template <> struct FormatOf<kAffine + 3> { typedef Parts<Packed<2, 1, 0, true>, AffineScales> Is; };
template <> struct FormatOf<kAffine + 4> { typedef Parts<Packed<4, 0, 0>, AffineScales, 4> Is; };
template <> struct FormatOf<kAffine + 5> { typedef Parts<Packed<4, 1, 0, true>, AffineScales> Is; };
template <> struct FormatOf<kAffine + 6> { typedef Parts<Packed<4, 2, 0>, AffineScales> Is; };
template <> struct FormatOf<kAffine + 8> { typedef Parts<UnsignedBytes, AffineScales> Is; };
// clang-format on

template <int kType>
using Format = typename FormatOf<kType>::Is;

FUNCTION bool is_gguf(int type) { return type < kDense; }

#endif
