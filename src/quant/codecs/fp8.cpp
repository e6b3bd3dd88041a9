// E4M3 codes with a scale for each 128 of a row, which holds a checkpoint's scales by tensor, row or block.
#include "quant/codec.h"

namespace temper {
namespace {

QuantizedLayout fp8_layout(DType /*type*/, int64_t rows, int64_t cols) {
  const int64_t scales = rows * fp8_row_bytes(cols);
  const int64_t end = scales + round_up(4 * (scales / kFp8Block), 16);
  return {scales, end, end, end};
}

void decode_fp8(DType type, const uint8_t* bytes, int64_t rows, int64_t cols, int64_t first, int64_t end,
                float* to) {
  const uint8_t* const scales = bytes + fp8_layout(type, rows, cols).scales;
  for (int64_t row = first / cols; row < end / cols; ++row) {
    const int64_t start = row * fp8_row_bytes(cols);
    for (int64_t at = start; at < start + cols; ++at)
      *to++ = e4m3_to_float(bytes[at]) * value_at<float>(scales, at / kFp8Block);
  }
}

}  // namespace

const Codec kFp8Codec{fp8_layout, nullptr, decode_fp8};

}  // namespace temper
