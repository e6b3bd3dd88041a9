#pragma once

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/row_kernels.h"
#include "base/error.h"
#include "base/integers.h"

// What the ops that work a row at a time share.
namespace temper::cpu {

// Elements in a task: a few microseconds of work.
constexpr int64_t kTaskElements = 16384;

template <class Visit>
void for_each_row(Context& context, const Tensor& shape, const Visit& visit) {
  const int64_t step = ceil_div(kTaskElements, shape.cols);
  context.pool.for_each(ceil_div(shape.rows, step), [&](int64_t index, int) {
    for (int64_t row = index * step; row < std::min(shape.rows, (index + 1) * step); ++row) visit(row);
  });
}

// Calls visit(row, first column, count). Long rows are divided too, since the optimiser's parameters are one
// row.
template <class Visit>
void for_each_span(Context& context, const Tensor& shape, const Visit& visit) {
  const int64_t spans = ceil_div(shape.cols, kTaskElements);
  if (spans == 1) return for_each_row(context, shape, [&](int64_t row) { visit(row, 0, shape.cols); });
  context.pool.for_each(shape.rows * spans, [&](int64_t index, int) {
    const int64_t col = index % spans * kTaskElements;
    visit(index / spans, col, std::min(kTaskElements, shape.cols - col));
  });
}

// A matrix that is only needed on the way is made in Context::chunk, this many rows at a time.
constexpr int64_t kChunkRows = 256;

inline void reserve_chunk(Context& context, const Tensor& shape) {
  context.chunk.reserve(kChunkRows * shape.cols);
}

// Calls visit(first row, room for the rows from there on).
template <class Visit>
void for_each_chunk(Context& context, const Tensor& shape, const Visit& visit) {
  const std::shared_ptr<void> memory(std::shared_ptr<void>(), context.chunk.data());
  for (int64_t first = 0; first < shape.rows; first += kChunkRows)
    visit(first,
          Tensor{memory, 0, DType::kF32, std::min(kChunkRows, shape.rows - first), shape.cols, shape.cols});
}

// Long sums add this many terms in f32, and those sums in f64.
constexpr int64_t kSumLength = 1024;

template <class PartialSum>
double long_sum(Range range, const PartialSum& partial_sum) {
  double sum = 0;
  for (int64_t at = range.begin; at < range.end; at += kSumLength)
    sum += partial_sum(at, std::min(kSumLength, range.end - at));
  return sum;
}

inline float logistic(float x) { return 1 / (1 + std::exp(-x)); }

inline const int32_t* checked_indices(const char* what, const Tensor& indices, int64_t limit) {
  const int32_t* const values = integers(indices);
  for (int64_t i = 0; i < indices.cols; ++i) {
    if (values[i] < 0 || values[i] >= limit)
      fail("{}[{}] is {}, wanted 0 to {}", what, i, values[i], limit - 1);
  }
  return values;
}

}  // namespace temper::cpu
