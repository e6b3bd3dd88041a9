#include "quant/codecs/gguf_codec.h"
#include "quant/codecs/scale_search.h"

namespace temper {
namespace {

void decode_q8_0(const BlockQ80& block, float* to) {
  const float scale = f16_to_float(block.scale);
  for (int j = 0; j < 32; ++j) to[j] = scale * static_cast<float>(block.codes[j]);
}

// A search gains too little here. -128 is left unused, as other programs' kernels may negate codes.
void encode_q8_0(const float* values, BlockQ80* blocks) {
  ScaleSearch<32> parts(values, -127, 127);
  const ScaleFit fit{by_lane([&](int l) { return as_f16(std::abs(parts.extreme(l)) / 127); })};
  parts.round(fit);
  for (int lane = 0; lane < kSearchLanes; ++lane) {
    blocks[lane].scale = float_to_f16(fit.scale[lane]);
    for (int j = 0; j < 32; ++j) blocks[lane].codes[j] = static_cast<int8_t>(parts.code(lane, j) - 127);
  }
}

}  // namespace

const Codec kQ80Codec{gguf_layout,
                      encode_gguf<BlockQ80, encode_q8_0>,
                      decode_gguf<BlockQ80, decode_q8_0>,
                      {.codes = {offsetof(BlockQ80, codes), 32}, .scales = {0, 2}, .unit_scales = {0x1p-7F}}};

}  // namespace temper
