#pragma once

#include <array>

#include "backend/cpu/matrix.h"
#include "base/integers.h"

namespace temper::cpu {

// out = scale * a b, or out += that.
struct Product {
  Matrix a;    // f32 [m, k]
  Matrix b;    // [k, n], of any floating-point or quantised type
  Matrix out;  // f32 [m, n], not transposed
  float scale = 1;
  bool accumulate = false;
  // Adds each term to `out` in turn, so that leading and trailing zeros in a row of a change no bit. It is
  // for a b that is not transposed, with a scale of 1 and without `accumulate`.
  bool chained = false;
};

// A block of b, widened to f32, that stays in a core's L2 cache while the rows of a pass by.
struct PackedBlock {
  static constexpr int64_t kDepth = 576;
  static constexpr int64_t kCols = 192;
  alignas(64) std::array<float, kDepth * kCols> values;
};

// A sum is taken in even parts of this many terms, each a chain of multiply-adds that is then added to the
// output.
constexpr int64_t depth_step_of(int64_t depth) {
  static_assert(PackedBlock::kDepth % 32 == 0);
  return round_up(ceil_div(depth, ceil_div(depth, PackedBlock::kDepth)), 32);
}

// On every instruction set, gemm() is fastest on multiples of these.
constexpr int64_t kGemmRows = 6;
constexpr int64_t kGemmCols = 64;
// Up to this many rows, reading b costs more than multiplying by it, so it is not packed.
constexpr int64_t kFewRows = 4;

// Our own kernels, which widen b as they pack it, on the calling thread. An element's bits do not depend on
// which other columns the product has, nor on its other rows, unless there are at most kFewRows and b is
// neither transposed nor quantised and the sum is not chained.
void gemm(const Product& product, PackedBlock& packed);

// gemm() for at most kFewRows rows, where a's rows and b's columns are adjacent in memory. This reads b once,
// as it lies, and adds in gemm()'s order. It does as many of the first columns as suit its vectors, and
// returns their number: none, unless b is f32, NF4 or Int8.
int64_t multiply_few_rows(const Product& product);

// The GEMM library: Accelerate on macOS and oneDNN elsewhere.
bool blas_is_faster(const Product& product);

// Does what gemm() does. The library takes only f32, so any other b is widened a block at a time.
void blas_gemm(const Product& product, PackedBlock& widened);

}  // namespace temper::cpu
