#include "checkpoints/fp8.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "checkpoints/parts.h"
#include "quant/quantize.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

// A stack of matrices of scales. An extent of 1 serves all of the weight's.
struct ScaleGrid {
  int64_t matrices = 1, rows = 1, cols = 1;
};

std::optional<ScaleGrid> scale_grid(const HostTensor& scales, const std::vector<int64_t>& shape) {
  if (scales.count() == 1) return ScaleGrid();
  std::vector<int64_t> extents = scales.shape;
  if (extents.size() == 1) extents.resize(shape.size(), 1);  // for each row, or each matrix of a stack
  if (extents.size() != shape.size() || (shape.size() == 3 && extents[0] != shape[0])) return std::nullopt;
  const ScaleGrid grid{shape.size() == 3 ? shape[0] : 1, extents.end()[-2], extents.back()};
  const auto covers = [](int64_t count, int64_t size) {
    return count == 1 || count == ceil_div(size, kFp8Block);
  };
  const int64_t rows = shape.end()[-2];
  const bool fits = (grid.rows == rows || covers(grid.rows, rows)) && covers(grid.cols, shape.back());
  return fits ? std::optional(grid) : std::nullopt;
}

bool has_e4m3_nan(const uint8_t* codes, int64_t count) {
  return std::memchr(codes, 0x7f, count) != nullptr || std::memchr(codes, 0xff, count) != nullptr;
}

}  // namespace

std::optional<DType> fp8_type(const TensorMap& tensors, const std::string& name) {
  const auto codes = tensors.find(name);
  return codes != tensors.end() && codes->second.type == DType::kE4M3 ? std::optional(DType::kFp8)
                                                                      : std::nullopt;
}

HostTensor take_fp8(TensorMap& tensors, const std::string& name, const std::vector<int64_t>& shape) {
  const HostTensor codes = take_part(tensors, name, DType::kE4M3, shape);
  const std::string scales_name = name + (tensors.contains(name + "_scale") ? "_scale" : "_scale_inv");
  const HostTensor stored_scales = take_part(tensors, scales_name);
  const std::optional<ScaleGrid> grid = scale_grid(stored_scales, shape);
  if (!is_float(stored_scales.type) || !grid)
    reject_part(scales_name, stored_scales, "a float for each matrix, row or block of 128 x 128");
  const std::vector<float> scales = finite_values(scales_name, stored_scales);
  for (const std::string& unused :
       {sibling(name, "activation_scale"), sibling(name, "input_scale"), name + "_activation_scale"})
    tensors.erase(unused);

  const int64_t rows = codes.rows(), cols = shape.back(), row_bytes = fp8_row_bytes(cols);
  const int64_t matrix_rows = shape.end()[-2], row_blocks = row_bytes / kFp8Block;
  const QuantizedBuffer matrix(DType::kFp8, rows, cols);
  parallel_for(rows, threads_for(codes.count()), [&](int64_t row) {
    uint8_t* const to = matrix.bytes + row * row_bytes;
    std::memcpy(to, static_cast<const char*>(codes.data) + row * cols, cols);
    std::fill(to + cols, to + row_bytes, 0);
    if (has_e4m3_nan(to, cols))
      fail("the tensor {} should hold finite numbers, but has NaN in row {}", name, row);
    const int64_t within = row % matrix_rows;
    const int64_t down = grid->rows == matrix_rows ? within : within / kFp8Block % grid->rows;
    const float* const own = &scales[(row / matrix_rows % grid->matrices * grid->rows + down) * grid->cols];
    for (int64_t block = 0; block < row_blocks; ++block)
      matrix.floats_at(matrix.layout.scales)[row * row_blocks + block] = own[block % grid->cols];
  });
  release_pages(codes);
  return matrix.tensor;
}

}  // namespace temper
