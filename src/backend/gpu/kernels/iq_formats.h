#pragma once

// The Formats of GGUF's IQ types, whose codes select from tables. quant/gguf_blocks.h and
// quant/codecs/iq_books.cpp describe their blocks.

#include "backend/gpu/kernels/formats.h"

#ifdef ON_GPU

enum {
  kIq2Xxs = 16,
  kIq2Xs = 17,
  kIq3Xxs = 18,
  kIq1S = 19,
  kIq4Nl = 20,
  kIq3S = 21,
  kIq2S = 22,
  kIq4Xs = 23,
  kIq1M = 29
};

TABLE float kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct Iq4Codes {
  enum { kBits = 4, kHighBits = 0, kBias = 0 };
};
template <typename C>
FUNCTION float read_code(Iq4Codes, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  return kIq4Values[(codes.word[vec] >> (i % 4 * 8 + i / 4 * 4)) & 15U];
}

struct Iq4XsScales {
  enum { kScalesIn32 = 1, kHasMinimum = 0, kPartBytes = 0, kScaleBytes = 8 };
};
template <typename C>
FUNCTION void load_scales(Iq4XsScales, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  UNROLL for (int i = 0; i < 2; ++i) codes.scale[i] =
      read_plane<unsigned>(matrix + p.scales, at.vec / 32 * 2 + i);
}
template <typename C>
FUNCTION Scale read_scale(Iq4XsScales, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned part = eighth_of(codes, vec);
  return six_bit_scale(codes.scale[0], codes.scale[1] >> (4 * part), codes.scale[0] >> (16 + 2 * part));
}

TABLE unsigned short kCodeBooks[] = {
#include "quant/code_books.inc"
};
enum {
  kIq2XxsBook = 0,
  kIq2XsBook = 256,
  kIq2SBook = 768,
  kIq3XxsBook = 1792,
  kIq3SBook = 2048,
  kIq1Book = 2560
};

// The first four levels, of kLevelBits each, in a byte each.
template <int kLevelBits>
FUNCTION unsigned levels_to_bytes(unsigned levels) {
  levels &= (1U << (4 * kLevelBits)) - 1;
  levels = (levels | levels << (16 - 2 * kLevelBits)) & (0x00010001U * ((1U << (2 * kLevelBits)) - 1));
  return (levels | levels << (8 - kLevelBits)) & (0x01010101U * ((1U << kLevelBits) - 1));
}

FUNCTION unsigned with_eighth_sign(unsigned bits) {
  bits &= 127U;
  return bits | ((0x6996U >> ((bits ^ bits >> 4) & 15U)) & 1U) << 7;
}

// Value i of a vector with these eight signs, from the magnitudes of its half.
FUNCTION float signed_level(unsigned magnitudes, unsigned signs, int i) {
  return biased_byte(with_signs(magnitudes, bits_to_bytes(signs >> (i / 4 * 4))), i % 4);
}

FUNCTION float iq2_value(unsigned entry, unsigned signs, int i) {
  const unsigned levels = levels_to_bytes<2>(unsigned(kCodeBooks[entry]) >> (i / 4 * 8));
  return signed_level(0x08080808U + 17 * levels + ((levels >> 1) & 0x01010101U), signs, i);
}

// In eighths.
FUNCTION float iq1_value(unsigned code, unsigned down, int i) {
  const unsigned levels = levels_to_bytes<2>(unsigned(kCodeBooks[kIq1Book + code]) >> (i / 4 * 8));
  return biased_byte(8 * levels + 0x01010101U * (kSignedZero - 7 - 2 * down), i % 4);
}

FUNCTION Scale odd_scale(unsigned scale, float unit, unsigned part) {
  return {from_f16(scale) * unit * float(2 * part + 1), 0.0F};
}

// A vector's byte of its quartet's word.
template <typename C>
FUNCTION unsigned byte_of_vec(unsigned word, LOCAL const C& codes, int vec) {
  return (word >> (8 * place_in_quartet(codes, vec))) & 255U;
}

// IQ3's code for the half of a vector that value i is in.
template <typename C>
FUNCTION unsigned byte_of_half(LOCAL const C& codes, int vec, int i) {
  return (word_of_pair(codes, vec) >> (place_in_quartet(codes, vec) % 2 * 16 + i / 4 * 8)) & 255U;
}

// Both the coding and the scaling of a type with a code book, since its fields mix codes, signs and scales.
template <int kType, int kFirstBits, int kSecondBits, int kScales, int kBytesOfParts, int kBytesOfScale = 2>
struct BookBlock {
  enum { kBits = kFirstBits, kHighBits = kSecondBits, kBias = kByteBias + kSignedZero };
  enum { kScalesIn32 = kScales, kHasMinimum = 0, kPartBytes = kBytesOfParts, kScaleBytes = kBytesOfScale };
};

typedef BookBlock<kIq2Xxs, 2, 0, 1, 0> Iq2Xxs;
template <typename C>
FUNCTION void load_scales(Iq2Xxs, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq2Xxs, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned signs = codes.word[vec / 4 * 2 + 1] >> (7 * place_in_quartet(codes, vec));
  return iq2_value(kIq2XxsBook + byte_of_vec(codes.word[vec / 4 * 2], codes, vec), with_eighth_sign(signs),
                   i);
}
template <typename C>
FUNCTION Scale read_scale(Iq2Xxs, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 0.125F, codes.word[vec / 4 * 2 + 1] >> 28);
}

typedef BookBlock<kIq2Xs, 2, 0, 2, 8> Iq2Xs;
template <typename C>
FUNCTION void load_scales(Iq2Xs, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned char>(matrix + p.scale_codes, at.vec / 4, codes);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq2Xs, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned code = word_of_pair(codes, vec) >> (place_in_quartet(codes, vec) % 2 * 16);
  return iq2_value(kIq2XsBook + (code & 511U), with_eighth_sign(code >> 9), i);
}
template <typename C>
FUNCTION Scale read_scale(Iq2Xs, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 0.125F,
                   (codes.scale[vec / 4] >> (place_in_quartet(codes, vec) / 2 * 4)) & 15U);
}

typedef BookBlock<kIq2S, 1, 1, 2, 16> Iq2S;
template <typename C>
FUNCTION void load_scales(Iq2S, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  DEVICE const unsigned char* parts = matrix + p.scale_codes + long(at.vec / 32) * Iq2S::kPartBytes;
  load_by_quartet<unsigned char>(parts, at.vec / 4 % 8, codes);
  codes.scale[3] = read_plane<unsigned>(parts, 2 + at.vec / 16 % 2);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq2S, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned high = (codes.scale[vec / 4] >> (2 * place_in_quartet(codes, vec))) & 3U;
  return iq2_value(kIq2SBook + (byte_of_vec(codes.word[vec / 4], codes, vec) | high << 8),
                   byte_of_vec(codes.high[vec / 4], codes, vec), i);
}
template <typename C>
FUNCTION Scale read_scale(Iq2S, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 0.125F, (codes.scale[3] >> (sixteenth_of(codes, vec) % 8 * 4)) & 15U);
}

typedef BookBlock<kIq3Xxs, 2, 1, 1, 0> Iq3Xxs;
template <typename C>
FUNCTION void load_scales(Iq3Xxs, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq3Xxs, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned levels = levels_to_bytes<4>(kCodeBooks[kIq3XxsBook + byte_of_half(codes, vec, i)]);
  const unsigned magnitudes = 8 * levels + 0x04040404U + (((levels + 0x01010101U) >> 2) & 0x02020202U);
  return signed_level(magnitudes, with_eighth_sign(codes.high[vec / 4] >> (7 * place_in_quartet(codes, vec))),
                      i);
}
template <typename C>
FUNCTION Scale read_scale(Iq3Xxs, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 0.25F, codes.high[vec / 4] >> 28);
}

typedef BookBlock<kIq3S, 2, 0, 1, 44> Iq3S;
template <typename C>
FUNCTION void load_scales(Iq3S, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  DEVICE const unsigned char* parts = matrix + p.scale_codes + long(at.vec / 32) * Iq3S::kPartBytes;
  load_by_quartet<unsigned char>(parts, at.vec / 4 % 8, codes);
  UNROLL for (int i = 0; i < C::kQuartets; ++i) codes.high[i] =
      read_plane<unsigned>(parts, 2 + at.vec / 4 % 8 + i);
  codes.scale[3] = read_plane<unsigned>(parts, 10);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq3S, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned high = (codes.scale[vec / 4] >> (2 * place_in_quartet(codes, vec) + i / 4)) & 1U;
  const unsigned levels =
      levels_to_bytes<4>(kCodeBooks[kIq3SBook + (byte_of_half(codes, vec, i) | high << 8)]);
  return signed_level(2 * levels + 0x01010101U, byte_of_vec(codes.high[vec / 4], codes, vec), i);
}
template <typename C>
FUNCTION Scale read_scale(Iq3S, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 1.0F, (codes.scale[3] >> (4 * eighth_of(codes, vec))) & 15U);
}

typedef BookBlock<kIq1S, 1, 0, 1, 16> Iq1S;
template <typename C>
FUNCTION void load_scales(Iq1S, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned short>(matrix + p.scale_codes, at.vec / 4, codes);
  load_block_scale(p, matrix, at, codes);
}
template <typename C>
FUNCTION float read_code(Iq1S, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned high = (codes.scale[vec / 4] >> (3 * place_in_quartet(codes, vec))) & 7U;
  return iq1_value(byte_of_vec(codes.word[vec / 4], codes, vec) | high << 8, codes.scale[vec / 4] >> 15, i);
}
template <typename C>
FUNCTION Scale read_scale(Iq1S, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  return odd_scale(codes.scale[2], 0.125F, (codes.scale[vec / 4] >> 12) & 7U);
}

typedef BookBlock<kIq1M, 1, 0, 2, 16, 8> Iq1M;
template <typename C>
FUNCTION void load_scales(Iq1M, CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL C& codes) {
  load_by_quartet<unsigned short>(matrix + p.scale_codes, at.vec / 4, codes);
  UNROLL for (int i = 0; i < 2; ++i) codes.scale[2 + i] =
      read_plane<unsigned>(matrix + p.scales, at.vec / 32 * 2 + i);
}
template <typename C>
FUNCTION float read_code(Iq1M, GROUP const float*, LOCAL const C& codes, int vec, int i) {
  const unsigned high = codes.scale[vec / 4] >> (4 * place_in_quartet(codes, vec));
  return iq1_value(byte_of_vec(codes.word[vec / 4], codes, vec) | (high & 7U) << 8, (high >> 3) & 1U, i);
}
template <typename C>
FUNCTION Scale read_scale(Iq1M, CodesParams, GROUP const float*, LOCAL const C& codes, int vec) {
  const unsigned first = codes.scale[2], second = codes.scale[3], part = sixteenth_of(codes, vec);
  const unsigned quarters = ((first >> 12) & 0x000f000fU) | ((second >> 4) & 0x0f000f00U);
  return odd_scale(quarters | quarters >> 12, 0.125F,
                   ((part < 8 ? first : second) >> (part / 4 % 2 * 16 + part % 4 * 3)) & 7U);
}

// clang-format off
template <> struct FormatOf<kIq4Nl>  { typedef Parts<Iq4Codes, F16Scales> Is; };
template <> struct FormatOf<kIq4Xs>  { typedef Parts<Iq4Codes, Iq4XsScales> Is; };
template <> struct FormatOf<kIq3S>   { typedef Parts<Iq3S, Iq3S> Is; };
template <> struct FormatOf<kIq3Xxs> { typedef Parts<Iq3Xxs, Iq3Xxs> Is; };
template <> struct FormatOf<kIq2S>   { typedef Parts<Iq2S, Iq2S> Is; };
template <> struct FormatOf<kIq2Xs>  { typedef Parts<Iq2Xs, Iq2Xs> Is; };
template <> struct FormatOf<kIq2Xxs> { typedef Parts<Iq2Xxs, Iq2Xxs> Is; };
template <> struct FormatOf<kIq1M>   { typedef Parts<Iq1M, Iq1M> Is; };
template <> struct FormatOf<kIq1S>   { typedef Parts<Iq1S, Iq1S> Is; };
// clang-format on

#endif
