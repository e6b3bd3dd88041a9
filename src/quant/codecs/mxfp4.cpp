#include <cmath>

#include "quant/codecs/gguf_codec.h"

namespace temper {
namespace {

void decode_mxfp4(const BlockMxfp4& block, float* to) {
  const float scale = mxfp4_scale(block.exponent);
  for (int j = 0; j < 16; ++j) {
    to[j] = scale * static_cast<float>(kMxfp4Values[block.low[j] & 15]);
    to[16 + j] = scale * static_cast<float>(kMxfp4Values[block.low[j] >> 4]);
  }
}

// Rounds 32 values at the block's exponent. Returns the squared error.
double round_to_mxfp4(const float* values, BlockMxfp4& block) {
  const double scale = mxfp4_scale(block.exponent), inverse = 1 / scale;
  double error = 0;
  for (int j = 0; j < 32; ++j) {
    const double size = std::abs(values[j]) * inverse;
    int code = 0;
    for (int i = 0; i < 7; ++i) code += int{2 * size > kMxfp4Values[i] + kMxfp4Values[i + 1]};
    error += (size - kMxfp4Values[code]) * (size - kMxfp4Values[code]);
    block.low[j % 16] |= (code > 0 && values[j] < 0 ? code + 8 : code) << (j / 16 * 4);
  }
  return error * scale * scale;
}

// The usual exponent puts the largest value from 8 to 16 on a scale that ends at 12, so the next is tried
// too.
BlockMxfp4 encode_mxfp4_block(const float* values) {
  float largest = 0;
  for (int j = 0; j < 32; ++j) largest = std::max(largest, std::abs(values[j]));
  const int usual = std::max(0, static_cast<int>(std::bit_cast<uint32_t>(largest) >> 23) - 2);
  BlockMxfp4 fine{static_cast<uint8_t>(usual)}, coarse{static_cast<uint8_t>(usual + 1)};
  return round_to_mxfp4(values, fine) > round_to_mxfp4(values, coarse) ? coarse : fine;
}

}  // namespace

const Codec kMxfp4Codec{gguf_layout,
                        encode_gguf<BlockMxfp4, encode_each<BlockMxfp4, encode_mxfp4_block>>,
                        decode_gguf<BlockMxfp4, decode_mxfp4>,
                        {.codes = {offsetof(BlockMxfp4, low), 16, 4, 16}, .scales = {0, 1}}};

}  // namespace temper
