#pragma once

#include <cstdint>

#include "ops/tensor.h"

namespace temper::cpu {

// A matrix in host memory, which may be the transpose of a Tensor: one of the two steps is 1.
struct Matrix {
  char* data = nullptr;
  DType type = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_step = 0;  // elements from one row to the next
  int64_t col_step = 1;
  // Of a quantised matrix, `data` stays at the start of the whole, and this says where the view lies in it.
  struct Within {
    int64_t rows = 0;
    int64_t cols = 0;
    int64_t first = 0;  // elements before the view's first, row by row
  } whole{};

  static Matrix of(const Tensor& t) {
    return {
        static_cast<char*>(t.buffer.get()) + t.offset, t.type, t.rows, t.cols, t.stride, 1, {t.rows, t.cols}};
  }
  static Matrix of(float* values, int64_t rows, int64_t cols, int64_t row_step) {
    return {reinterpret_cast<char*>(values), DType::kF32, rows, cols, row_step};
  }

  // Weights are used where they lie in a file, so they may be neither f32 nor aligned.
  bool holds_floats() const {
    return type == DType::kF32 && reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0;
  }

  char* address(int64_t row, int64_t col = 0) const {
    return data + (row * row_step + col * col_step) * size_of(type);
  }
  float* floats(int64_t row, int64_t col = 0) const {
    return reinterpret_cast<float*>(data) + row * row_step + col * col_step;
  }

  Matrix transposed() const { return {data, type, cols, rows, col_step, row_step, whole}; }
  Matrix slice(int64_t row, int64_t col, int64_t row_count, int64_t col_count) const {
    const Within moved{whole.rows, whole.cols, whole.first + row * row_step + col * col_step};
    return {
        is_quantized(type) ? data : address(row, col), type, row_count, col_count, row_step, col_step, moved};
  }
  Matrix slice_rows(int64_t first, int64_t count) const { return slice(first, 0, count, cols); }
  Matrix slice_cols(int64_t first, int64_t count) const { return slice(0, first, rows, count); }
};

// Writes a view of a floating-point or quantised matrix to `to` as f32, with no gaps and stored the same way
// round, and returns that copy. Quantised values have the bits that quant/quantize.h gives.
Matrix decode(const Matrix& from, float* to);

}  // namespace temper::cpu
