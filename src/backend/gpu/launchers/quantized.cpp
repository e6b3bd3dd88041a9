#include "quant/quantized.h"

#include <bit>

#include "backend/gpu/gguf_planes.h"
#include "backend/gpu/launchers/matmul.h"
#include "base/error.h"
#include "quant/affine.h"

namespace temper::gpu {

int weight_type(DType type) {
  if (!is_quantized(type)) return kDense;
  if (const auto affine = affine_format(type)) return kAffine + affine->bits;
  if (is_gguf_type(type)) return static_cast<int>(traits_of(type).gguf_id.value());
  if (type == DType::kInt8) return kInt8;
  if (type == DType::kFp8) return kFp8;
  TEMPER_ASSERT(type == DType::kNF4 || type == DType::kNF4Single);
  return kNf4;
}

CodesParams codes_params(const Tensor& matrix) {
  if (!is_quantized(matrix.type)) return {.row_length = matrix.stride};
  // Kernels count vectors of eight codes in 32 bits.
  if (matrix.rows * ceil_div(matrix.cols, 16) > INT32_MAX / 2)
    fail("{} is too large for a GPU to decode", matrix.describe());
  if (is_gguf_type(matrix.type)) {
    const GgufPlanes planes = gguf_planes(matrix.type, matrix.rows * matrix.cols);
    const AffineFormat affine = affine_format(matrix.type).value_or(AffineFormat());
    return {.row_length = matrix.cols,
            .high = planes.high,
            .scale_codes = planes.scale_codes,
            .scales = planes.scales,
            .group_shift = std::countr_zero(static_cast<unsigned>(affine.group / 8)),
            .bf16_scales = affine.scale_type == DType::kBF16};
  }
  const QuantizedLayout layout = quantized_layout(matrix.type, matrix.rows, matrix.cols);
  if (matrix.type == DType::kFp8) return {.row_length = fp8_row_bytes(matrix.cols), .scales = layout.scales};
  const bool nested = matrix.type == DType::kNF4;
  return {.row_length = matrix.type == DType::kInt8 ? int8_row_bytes(matrix.cols) : matrix.cols,
          .scale_codes = layout.scales,
          .scales = nested ? layout.group_scales : layout.scales,
          .tables = layout.tables,
          .nested = nested,
          .one = 1};
}

}  // namespace temper::gpu
