#include <algorithm>
#include <atomic>

#include "backend/cpu/float_product.h"
#include "backend/cpu/rows.h"
#include "base/integers.h"

// A task finds a tile of y in its thread's scratch memory, and finishes it from there. No sum's order depends
// on the tiles.
namespace temper::cpu {
namespace {

constexpr int64_t kMostTileRows = 768;
constexpr int64_t kMostTileCols = PackedBlock::kCols;

static_assert(kMostTileRows % RoundedRows::kMostRows == 0 && kMostTileRows % kGemmRows == 0);

bool has_weight(const ops::Project& op, bool (*is_of_kind)(DType)) {
  return std::any_of(op.weights.begin(), op.weights.end(),
                     [&](const Tensor& weight) { return weight && is_of_kind(weight.type); });
}

bool needs_rounding(const ops::Project& op) {
  return has_weight(op, [](DType type) { return integer_product(type) != nullptr; });
}
bool needs_reordering(const ops::Project& op) {
  return op.x.rows > kMostDottedRows && has_weight(op, is_float);
}

// What the weights are multiplied by.
struct ProjectedInput {
  Matrix exact;
  RoundedGroup* groups;
  float* reordered;

  // The rounded rows that are stored together with `row`.
  RoundedRows rounded(int64_t row) const {
    const int64_t first = row - row % RoundedRows::kMostRows;
    return {groups + first * exact.cols / RoundedGroup::kValues,
            std::min(RoundedRows::kMostRows, exact.rows - first)};
  }

  void multiply(Range rows, const Matrix& weight, const Matrix& out, PackedBlock& packed) const {
    const Matrix x = exact.slice_rows(rows.begin, rows.size());
    if (is_float(weight.type))
      return multiply_floats({x, reordered + reordered_size(rows.begin, x.cols), weight, out}, packed);
    const IntegerProduct multiply_rounded = integer_product(weight.type);
    if (multiply_rounded == nullptr) return gemm({x, weight.transposed(), out}, packed);
    for (int64_t row = rows.begin; row < rows.end; row += RoundedRows::kMostRows) {
      const RoundedRows part = rounded(row);
      multiply_rounded(part, weight, out.slice_rows(row - rows.begin, part.rows));
    }
  }
};

ProjectedInput prepare_input(const ops::Project& op, Context& context) {
  const Matrix normed = Matrix::of(context.normed.data(), op.x.rows, op.x.cols, op.x.cols);
  const ProjectedInput input{op.norm_weight ? normed : Matrix::of(op.x), context.rounded.data(),
                             context.reordered.data()};
  const bool rounds = needs_rounding(op), reorders = needs_reordering(op);
  if (!op.norm_weight && !rounds && !reorders) return input;
  for_each_row(context, op.x, [&](int64_t row) {
    if (op.norm_weight)
      row_kernels().rms_norm(floats(op.x, row), floats(op.norm_weight), op.epsilon, normed.floats(row),
                             op.x.cols);
    if (rounds)
      round_row(input.exact.floats(row), op.x.cols, input.rounded(row), row % RoundedRows::kMostRows);
    if (reorders) reorder_row(input.exact, row, input.reordered);
  });
  // The rows that fill up the last tile are multiplied too.
  const Matrix last = Matrix::of(input.exact.floats(op.x.rows - 1), op.x.rows, op.x.cols, 0);
  for (int64_t row = op.x.rows; reorders && row % kGemmRows != 0; ++row)
    reorder_row(last, row, input.reordered);
  return input;
}

// Fills `tile` with the columns of y from `first` on, which may belong to several projections.
void find_tile(const ops::Project& op, const ProjectedInput& input, Range rows, int64_t first,
               const Matrix& tile, ThreadScratch& scratch) {
  int64_t start = 0, rank_start = 0;  // of this projection, in y and in lora_down
  for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
    const Tensor &weight = op.weights[p], &lora_b = op.lora_b[p];
    const int64_t begin = std::max(first, start), end = std::min(first + tile.cols, start + weight.rows);
    if (begin < end) {
      const auto part = [&](const Tensor& t) { return Matrix::of(t).slice_rows(begin - start, end - begin); };
      const Matrix out = tile.slice_cols(begin - first, end - begin);
      input.multiply(rows, part(weight), out, scratch.packed);
      if (lora_b) {
        const Matrix t = Matrix::of(op.lora_down).slice(rows.begin, rank_start, rows.size(), lora_b.cols);
        gemm({t, part(lora_b).transposed(), out, op.lora_scale, /*accumulate=*/true}, scratch.packed);
      }
    }
    start += weight.rows;
    rank_start += lora_b ? lora_b.cols : 0;
  }
  for (int64_t i = 0; op.bias && i < tile.rows; ++i)
    row_kernels().add(tile.floats(i), floats(op.bias, 0, first), tile.floats(i), tile.cols);
}

void finish_tile(const ops::Project& op, const ProjectedInput& input, Range rows, Range cols,
                 ThreadScratch& scratch) {
  const Matrix y = Matrix::of(scratch.values.data(), rows.size(), cols.size(), cols.size());
  const Matrix up = Matrix::of(y.floats(y.rows), y.rows, y.cols, y.cols);
  find_tile(op, input, rows, cols.begin, y, scratch);
  if (op.gate) find_tile(op, input, rows, op.out.cols + cols.begin, up, scratch);
  for (int64_t i = 0; i < y.rows; ++i) {
    float* const out = floats(op.out, rows.begin + i, cols.begin);
    if (op.gate) {
      row_kernels().swiglu(*op.gate, y.floats(i), up.floats(i), out, y.cols);
    } else if (op.addend) {
      row_kernels().add(y.floats(i), floats(op.addend, rows.begin + i, cols.begin), out, y.cols);
    } else {
      std::copy_n(y.floats(i), y.cols, out);
    }
  }
}

// As wide as can be, but with enough tiles that the threads finish together.
int64_t tile_cols(int64_t cols, int64_t threads) {
  constexpr int64_t kTilesEach = 8;
  return std::clamp(cols / (kTilesEach * threads) / kGemmCols * kGemmCols, kGemmCols, kMostTileCols);
}

}  // namespace

void reserve_for(const ops::Project& op, Context& context) {
  if (op.norm_weight) context.normed.reserve(op.x.rows * op.x.cols);
  if (needs_rounding(op)) context.rounded.reserve(op.x.rows * op.x.cols / RoundedGroup::kValues);
  if (needs_reordering(op)) context.reordered.reserve(reordered_size(op.x.rows, op.x.cols));
  reserve_on_each_thread(context, 2 * std::min(op.x.rows, kMostTileRows) * kMostTileCols);
}

void run(const ops::Project& op, Context& context) {
  const int64_t rows = op.out.rows, cols = op.out.cols;
  const ProjectedInput input = prepare_input(op, context);
  const int64_t width = tile_cols(cols, context.pool.size()), across = ceil_div(cols, width);
  const int64_t tiles = across * ceil_div(rows, kMostTileRows);
  const int64_t threads =
      rows * cols * op.x.cols < kSmallProduct ? 1 : std::min<int64_t>(tiles, context.pool.size());
  std::atomic<int64_t> claimed = 0;
  context.pool.for_each(threads, [&](int64_t /*task*/, int thread) {
    // Memory is fastest in long streams, so runs of tiles start long and shrink towards the end.
    while (true) {
      const int64_t count = std::max<int64_t>(1, (tiles - claimed) / (2 * threads)),
                    first = claimed.fetch_add(count);
      if (first >= tiles) return;
      for (int64_t tile = first; tile < std::min(tiles, first + count); ++tile) {
        const int64_t row = tile / across * kMostTileRows, col = tile % across * width;
        finish_tile(op, input, {row, std::min(rows, row + kMostTileRows)}, {col, std::min(cols, col + width)},
                    context.scratch[thread]);
      }
    }
  });
}

}  // namespace temper::cpu
