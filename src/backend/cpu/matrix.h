#pragma once

#include <cstdint>

#include "backend/tensor.h"

namespace temper::cpu {

// A matrix in host memory, which may be the transpose of a Tensor: one of the two steps is 1.
struct Matrix {
  char* data = nullptr;
  DType type = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_step = 0;  // elements from one row to the next
  int64_t col_step = 1;

  static Matrix of(const Tensor& t) {
    return {static_cast<char*>(t.buffer.get()) + t.offset, t.type, t.rows, t.cols, t.stride};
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

  Matrix transposed() const { return {data, type, cols, rows, col_step, row_step}; }
  Matrix slice_rows(int64_t first, int64_t count) const {
    return {address(first), type, count, cols, row_step, col_step};
  }
  Matrix slice_cols(int64_t first, int64_t count) const {
    return {address(0, first), type, rows, count, row_step, col_step};
  }
};

}  // namespace temper::cpu
