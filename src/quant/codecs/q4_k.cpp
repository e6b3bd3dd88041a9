// Q4_K, and Q5_K, which adds a fifth bit.
#include <type_traits>

#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

template <class Block>
void decode_with_mins(const Block& block, float* to) {
  for (int p = 0; p < 8; ++p) {
    const float scale = f16_to_float(block.scale) * part_factor(block.parts.data(), p, 0);
    const float min = f16_to_float(block.min_scale) * part_factor(block.parts.data(), p, 1);
    for (int j = 0; j < 32; ++j) {
      int code = (block.low[p / 2 * 32 + j] >> (p % 2 * 4)) & 15;
      if constexpr (std::is_same_v<Block, BlockQ5K>) code |= ((block.high[j] >> p) & 1) << 4;
      to[32 * p + j] = scale * static_cast<float>(code) - min;
    }
  }
}

template <class Block>
void encode_with_mins(const float* values, Block* blocks) {
  constexpr bool kFive = std::is_same_v<Block, BlockQ5K>;
  ScaleSearch<32> parts(values, 0, kFive ? 31 : 15);
  const ScaleFit ideal = parts.search_with_min();
  const auto unit_of = [](const SearchLanes& wanted) {
    const std::array units{as_f16(*std::max_element(wanted.begin(), wanted.begin() + 8) / 63),
                           as_f16(*std::max_element(wanted.begin() + 8, wanted.end()) / 63)};
    return by_lane([&](int l) { return units[l / 8]; });
  };
  const ScaleFit units{unit_of(ideal.scale), unit_of(ideal.min)};
  const ScaleFit multiples = parts.settle(ideal, units, 0, 63, true);
  for (int first = 0; first < kSearchLanes; first += 8) {
    Block& block = blocks[first / 8];
    block = {float_to_f16(units.scale[first]), float_to_f16(units.min[first])};
    for (int p = 0; p < 4; ++p) {
      for (int which = 0; which < 2; ++which) {
        const SearchLanes& from = which == 0 ? multiples.scale : multiples.min;
        const auto later = static_cast<int>(from[first + 4 + p]);
        block.parts[4 * which + p] = static_cast<int>(from[first + p]) | (later >> 4 << 6);
        block.parts[8 + p] |= (later & 15) << (4 * which);
      }
    }
    for (int j = 0; j < 32; ++j) {
      for (int p = 0; p < 8; p += 2) {
        const int even = parts.code(first + p, j);
        const int odd = parts.code(first + p + 1, j);
        block.low[16 * p + j] = (even & 15) | ((odd & 15) << 4);
        if constexpr (kFive) block.high[j] |= ((even >> 4) | (odd >> 4 << 1)) << p;
      }
    }
  }
}

}  // namespace

const Codec kQ4KCodec{
    gguf_layout,
    encode_gguf<BlockQ4K, encode_with_mins>,
    decode_gguf<BlockQ4K, decode_with_mins>,
    {.codes = {offsetof(BlockQ4K, low), 128, 4, 32}, .scales = {0, 16}, .unit_scales = {0x1p-10F, 0x1p-7F}}};

const Codec kQ5KCodec{gguf_layout,
                      encode_gguf<BlockQ5K, encode_with_mins>,
                      decode_gguf<BlockQ5K, decode_with_mins>,
                      {.codes = {offsetof(BlockQ5K, low), 128, 4, 32},
                       .high = {offsetof(BlockQ5K, high), 32, 1, 32},
                       .scales = {0, 16},
                       .unit_scales = {0x1p-11F, 0x1p-7F}}};

}  // namespace temper
