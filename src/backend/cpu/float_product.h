#pragma once

#include <cstdint>

#include "backend/cpu/gemm.h"
#include "base/integers.h"

// x weight^T for generation, with a weight of f32, f16 or bf16. One row is fastest as plain dot products, in
// which lane l of a vector sums every term l modulo the lanes. Many rows are fastest as in gemm(). Here they
// take the terms in the order of the dot products, so an element's bits depend only on its row of x and of
// the weight.
namespace temper::cpu {

// Up to this many rows are multiplied as dot products.
constexpr int64_t kMostDottedRows = 24;

// More rows need a copy of x in that order. Each kGemmRows rows of it lie together.
constexpr int64_t reordered_size(int64_t rows, int64_t cols) {
  return round_up(rows, kGemmRows) * round_up(cols, 16);
}
void reorder_row(const Matrix& x, int64_t row, float* reordered);

struct FloatProduct {
  Matrix x;
  const float* reordered;
  Matrix weight;  // [out.cols, x.cols]
  Matrix out;
};

// On the calling thread.
void multiply_floats(const FloatProduct& product, PackedBlock& packed);

}  // namespace temper::cpu
