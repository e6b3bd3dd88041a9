#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

void decode_q6_k(const BlockQ6K& block, float* to) {
  for (int p = 0; p < 16; ++p) {
    const float scale = f16_to_float(block.scale) * static_cast<float>(block.parts[p]);
    const int quarter = p / 2 % 4;
    const uint8_t* low = &block.low[p / 8 * 64 + p % 4 * 16];
    const uint8_t* high = &block.high[p / 8 * 32 + p % 2 * 16];
    for (int j = 0; j < 16; ++j) {
      const int code = ((low[j] >> (quarter / 2 * 4)) & 15) | (((high[j] >> (2 * quarter)) & 3) << 4);
      to[16 * p + j] = scale * static_cast<float>(code - 32);
    }
  }
}

BlockQ6K encode_q6_block(const float* values) {
  ScaleSearch<16> parts(values, -32, 31);
  const auto [unit, multiples] = parts.settle_signed(128);
  BlockQ6K block{.scale = float_to_f16(unit)};
  for (int p = 0; p < 16; ++p) {
    block.parts[p] = static_cast<int8_t>(multiples[p]);
    const int quarter = p / 2 % 4;
    for (int j = 0; j < 16; ++j) {
      block.low[p / 8 * 64 + p % 4 * 16 + j] |= (parts.code(p, j) & 15) << (quarter / 2 * 4);
      block.high[p / 8 * 32 + p % 2 * 16 + j] |= (parts.code(p, j) >> 4) << (2 * quarter);
    }
  }
  return block;
}

}  // namespace

const Codec kQ6KCodec{gguf_layout,
                      encode_gguf<BlockQ6K, encode_each<BlockQ6K, encode_q6_block>>,
                      decode_gguf<BlockQ6K, decode_q6_k>,
                      {.codes = {offsetof(BlockQ6K, low), 128, 4, 64},
                       .high = {offsetof(BlockQ6K, high), 64, 2, 32},
                       .scale_codes = {offsetof(BlockQ6K, parts), 16},
                       .scales = {offsetof(BlockQ6K, scale), 2},
                       .unit_scales = {0x1p-11F}}};

}  // namespace temper
