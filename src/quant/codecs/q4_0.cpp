// Q4_0, and Q5_0, which adds a fifth bit.
#include <type_traits>

#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

void decode_q4_0(const BlockQ40& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 16; ++j) {
    to[j] = scale * static_cast<float>((block.low[j] & 15) - 8);
    to[16 + j] = scale * static_cast<float>((block.low[j] >> 4) - 8);
  }
}

void decode_q5_0(const BlockQ50& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 32; ++j) {
    const int code = ((block.low[j % 16] >> (j / 16 * 4)) & 15) | (((block.high[j / 8] >> (j % 8)) & 1) << 4);
    to[j] = scale * static_cast<float>(code - 16);
  }
}

template <class Block>
void encode_single_scale(const float* values, Block* blocks) {
  constexpr bool kFive = std::is_same_v<Block, BlockQ50>;
  ScaleSearch<32> parts(values, kFive ? -16 : -8, kFive ? 15 : 7);
  const ScaleFit ideal = parts.search_through_zero();
  const ScaleFit fit{by_lane([&](int l) { return as_f16(ideal.scale[l]); })};
  parts.round(fit);
  for (int lane = 0; lane < kSearchLanes; ++lane) {
    Block& block = blocks[lane];
    block.scale = float_to_f16(fit.scale[lane]);
    for (int j = 0; j < 16; ++j)
      block.low[j] = (parts.code(lane, j) & 15) | ((parts.code(lane, 16 + j) & 15) << 4);
    if constexpr (kFive) {
      for (int j = 0; j < 32; ++j) block.high[j / 8] |= (parts.code(lane, j) >> 4) << (j % 8);
    }
  }
}

}  // namespace

const Codec kQ40Codec{
    gguf_layout,
    encode_gguf<BlockQ40, encode_single_scale>,
    decode_gguf<BlockQ40, decode_q4_0>,
    {.codes = {offsetof(BlockQ40, low), 16, 4, 16}, .scales = {0, 2}, .unit_scales = {0x1p-3F}}};

const Codec kQ50Codec{gguf_layout,
                      encode_gguf<BlockQ50, encode_single_scale>,
                      decode_gguf<BlockQ50, decode_q5_0>,
                      {.codes = {offsetof(BlockQ50, low), 16, 4, 16},
                       .high = {offsetof(BlockQ50, high), 4},
                       .scales = {0, 2},
                       .unit_scales = {0x1p-4F}}};

}  // namespace temper
