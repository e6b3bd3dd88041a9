// The IQ types of 1 to 3 bits. A block has eight groups of 32 values, and a code is the place of 8 or 4
// values in a code book. A part's scale s multiplies the block's by 2s + 1, and by a power of two that
// depends on the type.
#include "quant/codecs/gguf_codec.h"

namespace temper {
namespace {

constexpr auto kCodeBooks = std::to_array<uint16_t>({
#include "quant/code_books.inc"
});
constexpr int kIq2XxsBook = 0, kIq2XsBook = 256, kIq2SBook = 768, kIq3XxsBook = 1792, kIq3SBook = 2048,
              kIq1Book = 2560;
static_assert(kCodeBooks.size() == kIq1Book + 2048);

float odd_multiple(float scale, unsigned part) { return scale * static_cast<float>(2 * part + 1); }

// Each entry's levels as magnitudes, one in each byte. IQ2's levels stand for 8, 25 and 43. In IQ3_XXS, level
// n stands for 8n + 4, but 7 for 62, and in IQ3_S for 2n + 1. IQ1's are only multiplied by 8.
constexpr auto kBookValues = [] {
  std::array<uint64_t, kCodeBooks.size()> values{};
  for (int entry = 0; entry < std::ssize(values); ++entry) {
    const uint64_t twos = spread_to_bytes(kCodeBooks[entry], 2),
                   fours = spread_to_bytes(kCodeBooks[entry], 4);
    values[entry] = entry < kIq3XxsBook ? in_each_byte(8) + 17 * twos + field_of_bytes(twos, 1, 1)
                    : entry < kIq3SBook
                        ? 8 * fours + 0x04040404 + 2 * field_of_bytes(fours + 0x01010101, 3, 1)
                    : entry < kIq1Book ? 2 * fours + 0x01010101
                                       : 8 * twos;
  }
  return values;
}();

// For each eight signs, 1 in the bytes of the negative values.
constexpr auto kSignBytes = [] {
  std::array<uint64_t, 256> bytes{};
  for (int signs = 0; signs < 256; ++signs) bytes[signs] = spread_to_bytes(signs, 1);
  return bytes;
}();

// No magnitude is zero, so nothing carries into the next byte.
uint64_t negated_where(uint64_t magnitudes, unsigned signs) {
  return (magnitudes ^ kSignBytes[signs] * 255) + kSignBytes[signs];
}

// Of eight signs, seven are stored. The last makes the number of negative values even.
constexpr auto kEightSigns = [] {
  std::array<uint8_t, 128> signs{};
  for (unsigned seven = 0; seven < 128; ++seven) signs[seven] = seven | std::popcount(seven) % 2 << 7;
  return signs;
}();

unsigned with_eighth_sign(unsigned bits) { return kEightSigns[bits & 127]; }

uint64_t iq2_values(int entry, unsigned signs) { return negated_where(kBookValues[entry], signs); }

// Two scales of four bits, for a group's halves.
std::array<float, 2> iq2_scales(float scale, unsigned parts) {
  return {odd_multiple(scale / 8, parts & 15), odd_multiple(scale / 8, parts >> 4)};
}

uint64_t iq3_values(int first_entry, int second_entry, unsigned signs) {
  return negated_where(kBookValues[first_entry] | kBookValues[second_entry] << 32, signs);
}

// IQ1's levels 0, 1 and 2 stand for -1, 0 and 1, and all eight move up or down by 1/8. These are eighths.
uint64_t iq1_values(unsigned code, bool down) {
  return centred_bytes(kBookValues[kIq1Book + code], down ? 9 : 7);
}

// A group is four codes, and then a word with seven signs for each and the group's scale on top.
struct BlockIq2Xxs {
  static constexpr DType kType = DType::kIq2Xxs;
  uint16_t scale;
  std::array<uint8_t, 64> groups;
};

UnpackedGroup unpack_iq2_xxs(const BlockIq2Xxs& block, float scale, int group) {
  const auto rest = value_at<uint32_t>(block.groups.data(), 2 * group + 1);
  const auto eight = [&](int i) {
    return iq2_values(kIq2XxsBook + block.groups[8 * group + i], with_eighth_sign(rest >> 7 * i));
  };
  return {by_eights(eight), iq2_scales(scale, (rest >> 28) * 0x11)};
}

// A code of nine bits lies below its seven signs.
struct BlockIq2Xs {
  static constexpr DType kType = DType::kIq2Xs;
  uint16_t scale;
  std::array<uint16_t, 32> codes;
  std::array<uint8_t, 8> parts;
};

UnpackedGroup unpack_iq2_xs(const BlockIq2Xs& block, float scale, int group) {
  const auto eight = [&](int i) {
    const int code = block.codes[4 * group + i];
    return iq2_values(kIq2XsBook + (code & 511), with_eighth_sign(code >> 9));
  };
  return {by_eights(eight), iq2_scales(scale, block.parts[group])};
}

// A byte of `high` has two more bits for each of its group's codes.
struct BlockIq2S {
  static constexpr DType kType = DType::kIq2S;
  uint16_t scale;
  std::array<uint8_t, 32> low, signs;
  std::array<uint8_t, 8> high, parts;
};

UnpackedGroup unpack_iq2_s(const BlockIq2S& block, float scale, int group) {
  const auto eight = [&](int i) {
    const int code = block.low[4 * group + i] | (block.high[group] >> 2 * i & 3) << 8;
    return iq2_values(kIq2SBook + code, block.signs[4 * group + i]);
  };
  return {by_eights(eight), iq2_scales(scale, block.parts[group])};
}

// Each group has a word of signs and scale, as in IQ2_XXS.
struct BlockIq3Xxs {
  static constexpr DType kType = DType::kIq3Xxs;
  uint16_t scale;
  std::array<uint8_t, 64> codes;
  std::array<uint8_t, 32> words;
};

UnpackedGroup unpack_iq3_xxs(const BlockIq3Xxs& block, float scale, int group) {
  const auto rest = value_at<uint32_t>(block.words.data(), group);
  const auto eight = [&](int i) {
    const uint8_t* codes = &block.codes[8 * group + 2 * i];
    return iq3_values(kIq3XxsBook + codes[0], kIq3XxsBook + codes[1], with_eighth_sign(rest >> 7 * i));
  };
  const float factor = odd_multiple(scale / 4, rest >> 28);
  return {by_eights(eight), {factor, factor}};
}

// A byte of `high` has a ninth bit for each of its group's codes, and one of `parts` two groups' scales.
struct BlockIq3S {
  static constexpr DType kType = DType::kIq3S;
  uint16_t scale;
  std::array<uint8_t, 64> low;
  std::array<uint8_t, 8> high;
  std::array<uint8_t, 32> signs;
  std::array<uint8_t, 4> parts;
};

UnpackedGroup unpack_iq3_s(const BlockIq3S& block, float scale, int group) {
  const auto entry = [&](int j) {
    return kIq3SBook + (block.low[8 * group + j] | (block.high[group] >> j & 1) << 8);
  };
  const auto eight = [&](int i) {
    return iq3_values(entry(2 * i), entry(2 * i + 1), block.signs[4 * group + i]);
  };
  const float factor = odd_multiple(scale, block.parts[group / 2] >> (group % 2 * 4) & 15);
  return {by_eights(eight), {factor, factor}};
}

// A group's `high` has three more bits for each code, then three of scale, and then the way that it moves.
struct BlockIq1S {
  static constexpr DType kType = DType::kIq1S;
  uint16_t scale;
  std::array<uint8_t, 32> low;
  std::array<uint16_t, 8> high;
};

UnpackedGroup unpack_iq1_s(const BlockIq1S& block, float scale, int group) {
  const unsigned high = block.high[group];
  const auto eight = [&](int i) {
    return iq1_values(block.low[4 * group + i] | (high >> 3 * i & 7) << 8, (high >> 15) != 0);
  };
  const float factor = odd_multiple(scale / 8, high >> 12 & 7);
  return {by_eights(eight), {factor, factor}};
}

// `high` has four bits for each code: three more of it, and the way that its values move. Each of `parts` has
// the three-bit scales of four times 16 values, and on top a quarter of the block's scale.
struct BlockIq1M {
  static constexpr DType kType = DType::kIq1M;
  std::array<uint8_t, 32> low;
  std::array<uint16_t, 8> high;
  std::array<uint16_t, 4> parts;
};

uint16_t scale_of(const BlockIq1M& block) {
  uint16_t scale = 0;
  for (int i = 0; i < 4; ++i) scale |= block.parts[i] >> 12 << 4 * i;
  return scale;
}

UnpackedGroup unpack_iq1_m(const BlockIq1M& block, float scale, int group) {
  const auto eight = [&](int i) {
    const unsigned high = block.high[group] >> 4 * i;
    return iq1_values(block.low[4 * group + i] | (high & 7) << 8, (high & 8) != 0);
  };
  const unsigned parts = block.parts[group / 2] >> (group % 2 * 6);
  return {by_eights(eight), {odd_multiple(scale / 8, parts & 7), odd_multiple(scale / 8, parts >> 3 & 7)}};
}

template <class Block, UnpackedGroup (*kUnpackGroup)(const Block&, float, int)>
constexpr Codec book_codec(const BlockFields& fields) {
  return {gguf_layout, nullptr, decode_unpacked, fields, unpack_gguf<Block, kUnpackGroup>};
}

}  // namespace

// No field is reordered for GPUs, and `scale_codes` takes all that has no plane of its own.
const Codec kIq2XxsCodec = book_codec<BlockIq2Xxs, unpack_iq2_xxs>(
    {.codes = {offsetof(BlockIq2Xxs, groups), 64}, .scales = {0, 2}, .unit_scales = {0x1p-6F}});

const Codec kIq2XsCodec =
    book_codec<BlockIq2Xs, unpack_iq2_xs>({.codes = {offsetof(BlockIq2Xs, codes), 64},
                                           .scale_codes = {offsetof(BlockIq2Xs, parts), 8},
                                           .scales = {0, 2},
                                           .unit_scales = {0x1p-6F}});

const Codec kIq2SCodec = book_codec<BlockIq2S, unpack_iq2_s>({.codes = {offsetof(BlockIq2S, low), 32},
                                                              .high = {offsetof(BlockIq2S, signs), 32},
                                                              .scale_codes = {offsetof(BlockIq2S, high), 16},
                                                              .scales = {0, 2},
                                                              .unit_scales = {0x1p-6F}});

const Codec kIq3XxsCodec =
    book_codec<BlockIq3Xxs, unpack_iq3_xxs>({.codes = {offsetof(BlockIq3Xxs, codes), 64},
                                             .high = {offsetof(BlockIq3Xxs, words), 32},
                                             .scales = {0, 2},
                                             .unit_scales = {0x1p-8F}});

const Codec kIq3SCodec = book_codec<BlockIq3S, unpack_iq3_s>({.codes = {offsetof(BlockIq3S, low), 64},
                                                              .scale_codes = {offsetof(BlockIq3S, high), 44},
                                                              .scales = {0, 2},
                                                              .unit_scales = {0x1p-8F}});

const Codec kIq1SCodec = book_codec<BlockIq1S, unpack_iq1_s>({.codes = {offsetof(BlockIq1S, low), 32},
                                                              .scale_codes = {offsetof(BlockIq1S, high), 16},
                                                              .scales = {0, 2},
                                                              .unit_scales = {0x1p-3F}});

const Codec kIq1MCodec = book_codec<BlockIq1M, unpack_iq1_m>({.codes = {offsetof(BlockIq1M, low), 32},
                                                              .scale_codes = {offsetof(BlockIq1M, high), 16},
                                                              .scales = {offsetof(BlockIq1M, parts), 8},
                                                              .unit_scales = {0x1p-3F}});

}  // namespace temper
