#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backend/check/operand_values.h"
#include "base/random.h"

namespace temper {

// Makes the operands of one op case on the tested backend. Each is a view inside a larger matrix, whose other
// elements are guards: NaN around floating-point numbers, so that any sum that takes one in is spoilt. A case
// may cut such a view into several operands.
class CaseTensors {
 public:
  using ValueAt = std::function<float(int64_t row, int64_t col)>;

  CaseTensors(Backend& tested, Backend& trusted, uint64_t seed)
      : tested_(tested), trusted_(trusted), random_(seed) {}

  DType act() const { return tested_.activation_type(); }
  Random& random() { return random_; }

  Tensor filled(DType type, int64_t rows, int64_t cols, const ValueAt& value_at);
  Tensor input(DType type, int64_t rows, int64_t cols, float bound = 1);  // uniform within +-bound
  Tensor output(DType type, int64_t rows, int64_t cols);                  // NaN
  // Of the activation type.
  Tensor input(int64_t rows, int64_t cols, float bound = 1) { return input(act(), rows, cols, bound); }
  Tensor output(int64_t rows, int64_t cols) { return output(act(), rows, cols); }
  Tensor integers(const std::vector<int32_t>& values);  // i32 [1, n]
  Tensor integer_rows(const std::vector<int32_t>& values, int64_t cols);
  Tensor indices(int64_t count, int64_t limit);      // the first is limit - 1
  Tensor bytes(const std::vector<uint8_t>& values);  // u8 [1, n]
  // Through load_weight, from an odd address and with an odd stride. A quantised one lies among bytes that
  // are NaN as scales, and its blocks and rows differ in scale.
  Tensor weight(DType stored, int64_t rows, int64_t cols);

  // Gives the outputs of `op` the values that the trusted backend finds for them.
  void compute(const ops::Op& op) { run_elsewhere(op, tested_, trusted_); }

  // The matrix that an operand lies in, with its guards.
  Tensor whole_of(const Tensor& view) const;

 private:
  Tensor quantized_weight(DType type, int64_t rows, int64_t cols);
  Tensor view_in(const Tensor& whole, int64_t rows, int64_t cols);

  Backend& tested_;
  Backend& trusted_;
  Random random_;
  std::vector<Tensor> wholes_;
};

}  // namespace temper
