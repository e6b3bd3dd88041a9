#include "backend/cpu/projection.h"
#include "backend/cpu/rows.h"
#include "base/integers.h"

namespace temper::cpu {
namespace {

ProjectedInput prepare_input(const ops::Project& op, Context& context) {
  const Matrix normed = Matrix::of(context.normed.data(), op.x.rows, op.x.cols, op.x.cols);
  const ProjectedInput input =
      ProjectedInput::in(context, op.weights, op.norm_weight ? normed : Matrix::of(op.x));
  if (!op.norm_weight && input.groups == nullptr && input.reordered == nullptr) return input;
  for_each_row(context, op.x, [&](int64_t row) {
    if (op.norm_weight)
      row_kernels().rms_norm(floats(op.x, row), floats(op.norm_weight), op.epsilon, normed.floats(row),
                             op.x.cols);
    input.prepare(row);
  });
  return input;
}

}  // namespace

void reserve_for(const ops::Project& op, Context& context) {
  if (op.norm_weight) context.normed.reserve(op.x.rows * op.x.cols);
  ProjectedInput::reserve(context, op.weights, op.x.rows, 1);
}

void run(const ops::Project& op, Context& context) {
  Projection projection{.input = prepare_input(op, context),
                        .bias = op.bias ? floats(op.bias) : nullptr,
                        .lora_scale = op.lora_scale,
                        .gate = op.gate,
                        .addend = Matrix::of(op.addend),
                        .out = Matrix::of(op.out)};
  for (int64_t p = 0, first_rank = 0; p < std::ssize(op.weights); first_rank += op.lora_b[p++].cols) {
    projection.parts[p] = {Matrix::of(op.weights[p]),
                           Matrix::of(op.lora_down).slice_cols(first_rank, op.lora_b[p].cols),
                           Matrix::of(op.lora_b[p])};
  }
  const int64_t rows = op.out.rows, cols = op.out.cols;
  const int64_t width = projected_tile_cols(cols, context.pool.size()), across = ceil_div(cols, width);
  for_each_tile(context, across * ceil_div(rows, kMostTileRows), rows * cols * op.x.cols,
                [&](int64_t tile, ThreadScratch& scratch) {
                  const int64_t row = tile / across * kMostTileRows, col = tile % across * width;
                  projection.finish_tile({row, std::min(rows, row + kMostTileRows)},
                                         {col, std::min(cols, col + width)}, scratch);
                });
}

}  // namespace temper::cpu
