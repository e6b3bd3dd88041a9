#include "backend/tensor.h"

#include "base/error.h"

namespace temper {

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  TEMPER_ASSERT(first >= 0 && count > 0 && first + count <= rows);
  return {buffer, offset + first * stride * size_of(type), type, count, cols, stride};
}

Tensor Tensor::slice_cols(int64_t first, int64_t count) const {
  TEMPER_ASSERT(first >= 0 && count > 0 && first + count <= cols);
  return {buffer, offset + first * size_of(type), type, rows, count, stride};
}

std::string Tensor::describe() const { return fmt::format("{}[{}, {}]", name_of(type), rows, cols); }

}  // namespace temper
