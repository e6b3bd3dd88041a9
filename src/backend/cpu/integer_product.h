#pragma once

#include <array>
#include <cstdint>

#include "backend/cpu/matrix.h"

// Products of GGUF's weights, as they lie, with activations rounded to 8 bits.
namespace temper::cpu {

// 32 adjacent activations, each about scale * code.
struct RoundedGroup {
  static constexpr int64_t kValues = 32;

  std::array<int8_t, kValues> codes;
  float scale;  // the largest magnitude over 127; NaN if a value is not finite
  float sum;    // of the rounded values: what a weight's offset is multiplied by
  std::array<float, 2> half_sums;
};

// Up to kMostRows rows, with the rows of each group together: group g of row i is at g * rows + i.
struct RoundedRows {
  static constexpr int64_t kMostRows = 128;

  RoundedGroup* groups;
  int64_t rows;
};

void round_row(const float* x, int64_t count, const RoundedRows& to, int64_t row);

// out = x weight^T, on the calling thread. An element's bits depend only on its row of x and of the weight.
using IntegerProduct = void (*)(const RoundedRows& x, const Matrix& weight, const Matrix& out);

// Null for a type whose rows are not blocks.
IntegerProduct integer_product(DType type);

}  // namespace temper::cpu
