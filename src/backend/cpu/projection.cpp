#include "backend/cpu/projection.h"

#include "backend/cpu/float_product.h"
#include "backend/cpu/rows.h"
#include "base/integers.h"

namespace temper::cpu {
namespace {

constexpr int64_t kMostTileCols = PackedBlock::kCols;

static_assert(kMostTileRows % RoundedRows::kMostRows == 0 && kMostTileRows % kGemmRows == 0);

bool needs_rounding(std::span<const Tensor> weights) {
  return std::ranges::any_of(weights,
                             [](const Tensor& w) { return w && integer_product(w.type) != nullptr; });
}

bool needs_reordering(std::span<const Tensor> weights, int64_t rows) {
  return rows > kMostDottedRows &&
         std::ranges::any_of(weights, [](const Tensor& w) { return w && is_float(w.type); });
}

}  // namespace

// Each input's last tile of reordered rows is filled up.
void ProjectedInput::reserve(Context& context, std::span<const Tensor> weights, int64_t rows,
                             int64_t inputs) {
  const int64_t cols = weights.front().cols;
  if (needs_rounding(weights)) context.rounded.reserve(rows * cols / RoundedGroup::kValues);
  if (needs_reordering(weights, rows))
    context.reordered.reserve(reordered_size(rows + (inputs - 1) * 2 * kGemmRows, cols));
  reserve_on_each_thread(context, 2 * std::min(rows, kMostTileRows) * kMostTileCols);
}

ProjectedInput ProjectedInput::in(Context& context, std::span<const Tensor> weights, const Matrix& exact,
                                  int64_t first, int64_t index) {
  return {
      exact,
      needs_rounding(weights) ? context.rounded.data() + first * exact.cols / RoundedGroup::kValues : nullptr,
      needs_reordering(weights, exact.rows)
          ? context.reordered.data() + reordered_size(first + index * kGemmRows, exact.cols)
          : nullptr};
}

// The rounded rows that are stored together with `row`.
RoundedRows ProjectedInput::rounded(int64_t row) const {
  const int64_t first = row - row % RoundedRows::kMostRows;
  return {groups + first * exact.cols / RoundedGroup::kValues,
          std::min(RoundedRows::kMostRows, exact.rows - first)};
}

void ProjectedInput::prepare(int64_t row) const {
  if (groups != nullptr) round_row(exact.floats(row), exact.cols, rounded(row), row % RoundedRows::kMostRows);
  if (reordered == nullptr) return;
  reorder_row(exact, row, reordered);
  // The rows that fill up the last tile are multiplied too.
  const Matrix repeated = Matrix::of(exact.floats(row), exact.rows, exact.cols, 0);
  for (int64_t next = row + 1; row == exact.rows - 1 && next % kGemmRows != 0; ++next)
    reorder_row(repeated, next, reordered);
}

void ProjectedInput::multiply(Range rows, const Matrix& weight, const Matrix& out,
                              PackedBlock& packed) const {
  const Matrix x = exact.slice_rows(rows.begin, rows.size());
  if (is_float(weight.type)) {
    return multiply_floats(
        {x, reordered != nullptr ? reordered + reordered_size(rows.begin, x.cols) : nullptr, weight, out},
        packed);
  }
  const IntegerProduct multiply_rounded = integer_product(weight.type);
  if (multiply_rounded == nullptr) return gemm({x, weight.transposed(), out}, packed);
  for (int64_t row = rows.begin; row < rows.end; row += RoundedRows::kMostRows) {
    const RoundedRows part = rounded(row);
    multiply_rounded(part, weight, out.slice_rows(row - rows.begin, part.rows));
  }
}

// Fills `tile` with the columns of y from `first` on, which may belong to several parts.
void Projection::find_tile(Range rows, int64_t first, const Matrix& tile, ThreadScratch& scratch) const {
  int64_t start = 0;  // of this part, in y
  for (const auto& [weight, lora_down, lora_b] : parts) {
    const int64_t begin = std::max(first, start), end = std::min(first + tile.cols, start + weight.rows);
    if (begin < end) {
      const Matrix y = tile.slice_cols(begin - first, end - begin);
      input.multiply(rows, weight.slice_rows(begin - start, y.cols), y, scratch.packed);
      if (lora_b.rows > 0) {
        gemm({lora_down.slice_rows(rows.begin, rows.size()),
              lora_b.slice_rows(begin - start, y.cols).transposed(), y, lora_scale, /*accumulate=*/true},
             scratch.packed);
      }
    }
    start += weight.rows;
  }
  for (int64_t i = 0; bias != nullptr && i < tile.rows; ++i)
    row_kernels().add(tile.floats(i), bias + first, tile.floats(i), tile.cols);
}

void Projection::finish_tile(Range rows, Range cols, ThreadScratch& scratch) const {
  const Matrix y = Matrix::of(scratch.values.data(), rows.size(), cols.size(), cols.size());
  const Matrix up = Matrix::of(y.floats(y.rows), y.rows, y.cols, y.cols);
  find_tile(rows, cols.begin, y, scratch);
  if (gate) find_tile(rows, out.cols + cols.begin, up, scratch);
  for (int64_t i = 0; i < y.rows; ++i) {
    const int64_t row = out_rows != nullptr ? out_rows[rows.begin + i] : rows.begin + i;
    float* const to = out.floats(row, cols.begin);
    if (gate) {
      row_kernels().swiglu(*gate, y.floats(i), up.floats(i), to, y.cols);
    } else if (addend.rows > 0) {
      row_kernels().add(y.floats(i), addend.floats(row, cols.begin), to, y.cols);
    } else {
      std::copy_n(y.floats(i), y.cols, to);
    }
  }
}

int64_t projected_tile_cols(int64_t cols, int64_t threads) {
  constexpr int64_t kTilesEach = 8;
  return std::clamp(cols / (kTilesEach * threads) / kGemmCols * kGemmCols, kGemmCols, kMostTileCols);
}

}  // namespace temper::cpu
