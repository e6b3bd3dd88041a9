// Q2_K and Q3_K, whose codes' low two bits lie alike.
#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

template <class Block>
uint64_t two_bit_codes(const Block& block, int group, int eight) {
  return field_of_bytes(value_at<uint64_t>(block.low.data(), group / 4 * 4 + eight), group % 4 * 2, 2);
}

template <class Block>
void store_two_bit_codes(const ScaleSearch<16>& parts, Block& block) {
  for (int p = 0; p < 16; ++p) {
    for (int j = 0; j < 16; ++j)
      block.low[p / 8 * 32 + p % 2 * 16 + j] |= (parts.code(p, j) & 3) << (p / 2 % 4 * 2);
  }
}

UnpackedGroup unpack_q2_k(const BlockQ2K& block, float scale, int group) {
  const float min_scale = f16_to_float(block.min_scale);
  const int first = block.parts[2 * group], second = block.parts[2 * group + 1];
  return {by_eights([&](int i) { return two_bit_codes(block, group, i); }),
          {scale * static_cast<float>(first & 15), scale * static_cast<float>(second & 15)},
          {min_scale * static_cast<float>(first >> 4), min_scale * static_cast<float>(second >> 4)}};
}

UnpackedGroup unpack_q3_k(const BlockQ3K& block, float scale, int group) {
  const auto part = [&](int p) {
    const int low = block.parts[p % 8] >> (p / 8 * 4) & 15, high = block.parts[8 + p % 4] >> (p / 4 * 2) & 3;
    return scale * static_cast<float>((low | high << 4) - 32);
  };
  const auto eight = [&](int i) {
    const uint64_t third = field_of_bytes(value_at<uint64_t>(block.high.data(), i), group, 1);
    return centred_bytes(two_bit_codes(block, group, i) | third << 2, 4);
  };
  return {by_eights(eight), {part(2 * group), part(2 * group + 1)}};
}

BlockQ2K encode_q2_block(const float* values) {
  ScaleSearch<16> parts(values, 0, 3);
  const ScaleFit ideal = parts.search_with_min();
  const auto unit_of = [](const SearchLanes& wanted) {
    const float unit = as_f16(std::ranges::max(wanted) / 15);
    return by_lane([&](int) { return unit; });
  };
  const ScaleFit units{unit_of(ideal.scale), unit_of(ideal.min)};
  const ScaleFit multiples = parts.settle(ideal, units, 0, 15, true);
  BlockQ2K block{.scale = float_to_f16(units.scale[0]), .min_scale = float_to_f16(units.min[0])};
  for (int p = 0; p < 16; ++p)
    block.parts[p] = static_cast<int>(multiples.scale[p]) | static_cast<int>(multiples.min[p]) << 4;
  store_two_bit_codes(parts, block);
  return block;
}

BlockQ3K encode_q3_block(const float* values) {
  ScaleSearch<16> parts(values, -4, 3);
  const auto [unit, multiples] = parts.settle_signed(32);
  BlockQ3K block{.scale = float_to_f16(unit)};
  for (int p = 0; p < 16; ++p) {
    const int part = static_cast<int>(multiples[p]) + 32;
    block.parts[p % 8] |= (part & 15) << (p / 8 * 4);
    block.parts[8 + p % 4] |= (part >> 4) << (p / 4 * 2);
    for (int j = 0; j < 16; ++j) block.high[p % 2 * 16 + j] |= (parts.code(p, j) >> 2) << (p / 2);
  }
  store_two_bit_codes(parts, block);
  return block;
}

}  // namespace

const Codec kQ2KCodec{gguf_layout,
                      encode_gguf<BlockQ2K, encode_each<BlockQ2K, encode_q2_block>>,
                      decode_unpacked,
                      {.codes = {offsetof(BlockQ2K, low), 64, 2, 32},
                       .scale_codes = {offsetof(BlockQ2K, parts), 16},
                       .scales = {offsetof(BlockQ2K, scale), 4},
                       .unit_scales = {0x1p-5F, 0x1p-4F}},
                      unpack_gguf<BlockQ2K, unpack_q2_k>};

const Codec kQ3KCodec{gguf_layout,
                      encode_gguf<BlockQ3K, encode_each<BlockQ3K, encode_q3_block>>,
                      decode_unpacked,
                      {.codes = {offsetof(BlockQ3K, low), 64, 2, 32},
                       .high = {offsetof(BlockQ3K, high), 32, 1, 32},
                       .scale_codes = {offsetof(BlockQ3K, parts), 12},
                       .scales = {offsetof(BlockQ3K, scale), 2},
                       .unit_scales = {0x1p-6F}},
                      unpack_gguf<BlockQ3K, unpack_q3_k>};

}  // namespace temper
