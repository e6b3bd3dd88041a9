#include "ops/tensor.h"

#include "base/error.h"
#include "quant/quantized.h"

namespace temper {

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  TEMPER_ASSERT(first >= 0 && count > 0 && first + count <= rows && !is_quantized(type));
  return {buffer, offset + first * stride * size_of(type), type, count, cols, stride, on_host};
}

Tensor Tensor::slice_cols(int64_t first, int64_t count) const {
  TEMPER_ASSERT(first >= 0 && count > 0 && first + count <= cols && !is_quantized(type));
  return {buffer, offset + first * size_of(type), type, rows, count, stride, on_host};
}

int64_t Tensor::extent() const {
  if (is_quantized(type)) return quantized_layout(type, rows, cols).bytes;
  return ((rows - 1) * stride + cols) * size_of(type);
}

std::string Tensor::describe() const { return fmt::format("{}[{}, {}]", name_of(type), rows, cols); }

}  // namespace temper
