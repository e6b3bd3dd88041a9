#pragma once

#include "quant/quantize.h"

namespace temper {

// Decodes to f32 `count` rows of a matrix of floats or of any quantised type, from `first` on, with no gaps.
inline void decode_rows(const HostTensor& matrix, int64_t first, int64_t count, float* to) {
  const int64_t cols = matrix.shape[1];
  if (is_quantized(matrix.type))
    return dequantize(matrix.type, matrix.data, matrix.shape[0], cols, first, count, to);
  convert(matrix.type, static_cast<const char*>(matrix.data) + first * cols * size_of(matrix.type),
          DType::kF32, to, count * cols);
}

}  // namespace temper
