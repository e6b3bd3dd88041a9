#pragma once

#include <array>
#include <cstdint>

#include "quant/dtype.h"

// The blocks of GGUF's quantised types, as they lie in a file. Scales of 16 bits are f16. Blocks in memory
// are not aligned, so they are copied in and out. Every product in these formulas is exact in f32 (11 bits of
// scale, times at most 13 of integers), so fusing a multiplication with a subtraction changes nothing. Q4_1
// and Q5_1 are in quant/affine.h, and the types with code books in their codec.
namespace temper {

// value = scale * code
struct BlockQ80 {
  static constexpr DType kType = DType::kQ80;
  uint16_t scale;
  std::array<int8_t, 32> codes;
};

// value = scale * (code - 8). Byte j holds value j in its low four bits, and value 16 + j in its high four.
struct BlockQ40 {
  static constexpr DType kType = DType::kQ40;
  uint16_t scale;
  std::array<uint8_t, 16> low;
};

// value = scale * (code - 16). `low` is as in Q4_0, and bit j % 8 of high[j / 8] is code j's fifth.
struct BlockQ50 {
  static constexpr DType kType = DType::kQ50;
  uint16_t scale;
  std::array<uint8_t, 4> high;
  std::array<uint8_t, 16> low;
};

// Eight parts of 32 values: value = scale * part's scale * code - min_scale * part's min.
// The parts' scales and mins have six bits. Those of parts 0 to 3 are the low bits of parts[0..3] and
// parts[4..7], whose top two bits are the top bits for parts 4 to 7; parts[8..11] hold the rest of the
// latter, the scale below the min. Parts 2k and 2k + 1 are the low and high halves of low[32k..].
struct BlockQ4K {
  static constexpr DType kType = DType::kQ4K;
  uint16_t scale;
  uint16_t min_scale;
  std::array<uint8_t, 12> parts;
  std::array<uint8_t, 128> low;
};

// The scale (0) or the min (1) of part p, from a block's `parts`.
[[gnu::always_inline]] inline float part_factor(const void* parts, int p, int which) {
  const int own = value_at<uint8_t>(parts, p % 4 + 4 * which);
  if (p < 4) return static_cast<float>(own & 63);
  return static_cast<float>((value_at<uint8_t>(parts, p + 4) >> 4 * which & 15) | own >> 6 << 4);
}

// As Q4_K. Bit p of high[j] is the fifth bit of part p's code j.
struct BlockQ5K {
  static constexpr DType kType = DType::kQ5K;
  uint16_t scale;
  uint16_t min_scale;
  std::array<uint8_t, 12> parts;
  std::array<uint8_t, 32> high;
  std::array<uint8_t, 128> low;
};

// Sixteen parts of 16 values: value = scale * part's scale * (code - 32). Code 128h + 32q + j has its low
// four bits in half q / 2 of low[64h + 32(q % 2) + j], and its top two at bit 2q of high[32h + j].
struct BlockQ6K {
  static constexpr DType kType = DType::kQ6K;
  std::array<uint8_t, 128> low;
  std::array<uint8_t, 64> high;
  std::array<int8_t, 16> parts;
  uint16_t scale;
};

// Sixteen parts of 16 values: value = scale * part's scale * code - min_scale * part's min. A byte of `parts`
// has the scale below the min. Code 128h + 32q + j is at bit 2q of low[32h + j].
struct BlockQ2K {
  static constexpr DType kType = DType::kQ2K;
  std::array<uint8_t, 16> parts;
  std::array<uint8_t, 64> low;
  uint16_t scale;
  uint16_t min_scale;
};

// Sixteen parts of 16 values: value = scale * (part's scale - 32) * (code - 4). `low` is as in Q2_K, and bit
// g of high[j] is the third of code 32g + j. Part p's scale has its low four bits in half p / 8 of parts[p %
// 8], and its top two at bit 2(p / 4) of parts[8 + p % 4].
struct BlockQ3K {
  static constexpr DType kType = DType::kQ3K;
  std::array<uint8_t, 32> high;
  std::array<uint8_t, 64> low;
  std::array<uint8_t, 12> parts;
  uint16_t scale;
};

constexpr std::array<int8_t, 16> kIq4Values{-127, -104, -83, -65, -49, -35, -22, -10,
                                            1,    13,   25,  38,  53,  69,  89,  113};

// value = scale * kIq4Values[code], with `low` as in Q4_0.
struct BlockIq4Nl {
  static constexpr DType kType = DType::kIq4Nl;
  uint16_t scale;
  std::array<uint8_t, 16> low;
};

// Eight parts like IQ4_NL's blocks, whose scales are scale * (part's scale - 32). Part p's has its low four
// bits at bit 4p of `low_parts`, and its top two at bit 2p of `high_parts`.
struct BlockIq4Xs {
  static constexpr DType kType = DType::kIq4Xs;
  uint16_t scale;
  uint16_t high_parts;
  uint32_t low_parts;
  std::array<uint8_t, 128> low;
};

// value = 2^(exponent - 128) * kMxfp4Values[code], with `low` as in Q4_0.
struct BlockMxfp4 {
  static constexpr DType kType = DType::kMxfp4;
  uint8_t exponent;
  std::array<uint8_t, 16> low;
};

// Twice the values of E2M1, whose top bit is the sign.
constexpr std::array<int8_t, 16> kMxfp4Values{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

[[gnu::always_inline]] inline float mxfp4_scale(uint8_t exponent) {
  return std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1U) << 23);
}

// The f16 that scales a whole block.
template <class Block>
uint16_t scale_of(const Block& block) {
  return block.scale;
}

}  // namespace temper
