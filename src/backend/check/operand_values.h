#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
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

// For each element of each operand that `op` writes, how far from `wanted` a correct backend with this
// activation type may be. `before` holds the operands as the op found them. For 8-bit codes it is
// the one difference that is allowed, with its sign.
OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted);

// Runs `op` on `tested`, which has prepared it, and on copies of its operands on `trusted`, another backend
// whose activation type is f32. Returns nullopt if the results differ by no more than rounding can explain,
// or else one line: "out[3, 17] is 0.5 where cpu gives 0.25 (tolerance 0.002)". NaN agrees with nothing.
std::optional<std::string> compare_op(ops::Op op, Backend& tested, Backend& trusted);

}  // namespace temper
