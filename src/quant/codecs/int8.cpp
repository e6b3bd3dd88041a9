// bitsandbytes' 8-bit weights, with a scale for each row.
#include <algorithm>
#include <cstring>
#include <limits>

#include "quant/codec.h"
#include "quant/quantize_kernels.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

QuantizedLayout int8_layout(DType /*type*/, int64_t rows, int64_t cols) {
  const int64_t scales = rows * int8_row_bytes(cols);
  const int64_t end = scales + round_up(4 * rows, 16);
  return {scales, end, end, end};
}

void encode_int8_row(const HostTensor& matrix, int64_t row, const QuantizedBuffer& to) {
  const int64_t cols = matrix.shape[1];
  const int64_t first = row * cols;
  float largest = 0;
  for (int64_t col = 0; col < cols; col += FloatChunk::kValues)
    largest = std::max(largest, FloatChunk(matrix, first + col, first + cols).largest);
  to.floats_at(to.layout.scales)[row] = largest / 127;

  // bitsandbytes divides by way of the reciprocal. Only a row that is all but zero needs the limit.
  const float factor = std::min(127 * reciprocal_of_scale(largest), std::numeric_limits<float>::max());
  const int64_t row_bytes = int8_row_bytes(cols);
  for (int64_t col = 0; col < cols; col += FloatChunk::kValues) {
    const FloatChunk chunk(matrix, first + col, first + cols);
    std::array<int8_t, FloatChunk::kValues> codes;
    quantize_kernels().int8(chunk.values.data(), chunk.blocks, factor, codes.data());
    std::memcpy(to.bytes + row * row_bytes + col, codes.data(),
                std::min(FloatChunk::kValues, row_bytes - col));
  }
}

void encode_int8(const HostTensor& matrix, int64_t threads, const QuantizedBuffer& to) {
  parallel_for(matrix.shape[0], threads, [&](int64_t row) { encode_int8_row(matrix, row, to); });
}

void decode_int8(DType type, const uint8_t* bytes, int64_t rows, int64_t cols, int64_t first, int64_t end,
                 float* to) {
  for (int64_t row = first / cols; row < end / cols; ++row) {
    const auto* codes = reinterpret_cast<const int8_t*>(bytes) + row * int8_row_bytes(cols);
    const float scale = value_at<float>(bytes + int8_layout(type, rows, cols).scales, row);
    for (int64_t col = 0; col < cols; ++col) *to++ = static_cast<float>(codes[col]) * scale;
  }
}

}  // namespace

const Codec kInt8Codec{int8_layout, encode_int8, decode_int8};

}  // namespace temper
