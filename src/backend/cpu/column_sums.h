#pragma once

#include <algorithm>

#include "backend/cpu/rows.h"

// Sums down the columns of a matrix, in an order that does not depend on the threads.
namespace temper::cpu {

// Sums down columns add blocks of this many rows in f32, and those sums in f64.
constexpr int64_t kSummedRows = 64;

inline int64_t row_blocks(const Tensor& x) { return ceil_div(x.rows, kSummedRows); }

// `Context::columns` holds a row of gains, a row of offsets, and then the blocks' sums.
inline float* column_gains(Context& context) { return context.columns.data(); }
inline float* column_offsets(Context& context, const Tensor& x) { return context.columns.data() + x.cols; }
inline float* block_sums(Context& context, const Tensor& x) { return context.columns.data() + 2 * x.cols; }

// Calls visit(row, sums), where the rows of a block share `width` sums that start at zero.
template <class Visit>
void sum_blocks(Context& context, const Tensor& x, int64_t width, const Visit& visit) {
  context.pool.for_each(row_blocks(x), [&](int64_t block, int) {
    float* const sums = block_sums(context, x) + block * width;
    std::fill_n(sums, width, 0.0F);
    for (int64_t row = block * kSummedRows; row < std::min(x.rows, (block + 1) * kSummedRows); ++row)
      visit(row, sums);
  });
}

inline double total_of_blocks(Context& context, const Tensor& x, int64_t width, Range columns) {
  double total = 0;
  for (int64_t block = 0; block < row_blocks(x); ++block) {
    const float* const sums = block_sums(context, x) + block * width;
    for (int64_t col = columns.begin; col < columns.end; ++col) total += sums[col];
  }
  return total;
}

}  // namespace temper::cpu
