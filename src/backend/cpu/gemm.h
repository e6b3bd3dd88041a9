#pragma once

#include <array>

#include "backend/cpu/matrix.h"

namespace temper::cpu {

// out = scale * a b, or out += that.
struct Product {
  Matrix a;    // f32 [m, k]
  Matrix b;    // [k, n], of any floating-point or quantised type
  Matrix out;  // f32 [m, n], not transposed
  float scale = 1;
  bool accumulate = false;
};

// A block of b, widened to f32, that stays in a core's L2 cache while the rows of a pass by.
struct PackedBlock {
  static constexpr int64_t kDepth = 576;
  static constexpr int64_t kCols = 192;
  alignas(64) std::array<float, kDepth * kCols> values;
};

// On every instruction set, gemm() is fastest on multiples of these.
constexpr int64_t kGemmRows = 6;
constexpr int64_t kGemmCols = 64;
// Up to this many rows, reading b costs more than multiplying by it, so it is not packed.
constexpr int64_t kFewRows = 4;

// Our own kernels, which widen b as they pack it, on the calling thread. An element's bits do not depend on
// which other columns the product has, nor on its other rows as long as there are more than kFewRows.
void gemm(const Product& product, PackedBlock& packed);

}  // namespace temper::cpu
