// IQ4_NL and IQ4_XS, whose codes select among 16 values that are closer together near zero.
#include "quant/codecs/gguf_codec.h"

namespace temper {
namespace {

UnpackedGroup unpack_iq4_group(const uint8_t* low, float scale) {
  std::array<int8_t, 32> codes;
  for (int j = 0; j < 16; ++j) {
    codes[j] = kIq4Values[low[j] & 15];
    codes[16 + j] = kIq4Values[low[j] >> 4];
  }
  return {std::bit_cast<CodeBytes>(codes), {scale, scale}};
}

UnpackedGroup unpack_iq4_nl(const BlockIq4Nl& block, float scale, int /*group*/) {
  return unpack_iq4_group(block.low.data(), scale);
}

UnpackedGroup unpack_iq4_xs(const BlockIq4Xs& block, float scale, int group) {
  const int part = static_cast<int>(block.low_parts >> 4 * group & 15) | (block.high_parts >> 2 * group & 3)
                                                                             << 4;
  return unpack_iq4_group(&block.low[16 * group], scale * static_cast<float>(part - 32));
}

}  // namespace

const Codec kIq4NlCodec{
    gguf_layout,
    nullptr,
    decode_unpacked,
    {.codes = {offsetof(BlockIq4Nl, low), 16, 4, 16}, .scales = {0, 2}, .unit_scales = {0x1p-7F}},
    unpack_gguf<BlockIq4Nl, unpack_iq4_nl>};

const Codec kIq4XsCodec{
    gguf_layout,
    nullptr,
    decode_unpacked,
    {.codes = {offsetof(BlockIq4Xs, low), 128, 4, 16}, .scales = {0, 8}, .unit_scales = {0x1p-11F}},
    unpack_gguf<BlockIq4Xs, unpack_iq4_xs>};

}  // namespace temper
