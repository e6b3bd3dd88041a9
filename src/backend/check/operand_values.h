#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace temper {

// A dense copy of a tensor. Doubles hold every element type exactly.
struct HostMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }
};

// A quantised matrix as u8 [1, its bytes]. Any other is returned as it is.
Tensor as_stored(const Tensor& tensor);

// A quantised matrix gives its values, rounded to the backend's activation type.
HostMatrix read_matrix(Backend& backend, const Tensor& from);

// By the names that ops::operands_of gives.
using OperandValues = std::map<std::string_view, HostMatrix>;

OperandValues read_operands(Backend& backend, ops::Op op);

// Runs `op` on copies of `values`, f32 unless they are integers, and returns what its operands hold
// afterwards. Operands that are one tensor in `op` are one tensor on `trusted`, whose activation type must be
// f32.
OperandValues run_on_copies(ops::Op op, const OperandValues& values, Backend& trusted);

// Does the work of `op`, whose operands are on `home`, on `other`, whose activation type must be f32.
void run_elsewhere(ops::Op op, Backend& home, Backend& other);

}  // namespace temper
