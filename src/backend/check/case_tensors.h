#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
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
  Tensor indices(int64_t count, int64_t limit);         // the first is limit - 1
  Tensor bytes(const std::vector<uint8_t>& values);     // u8 [1, n]
  // Through load_weight, from an odd address and with an odd stride. A quantised one lies among bytes that
  // are NaN as scales, and its blocks and rows differ in scale.
  Tensor weight(DType stored, int64_t rows, int64_t cols);

  // Gives the outputs of `op` the values that the trusted backend finds for them.
  void compute(const ops::Op& op) { run_elsewhere(op, tested_, trusted_); }

  // One matrix with its guards, as bytes. Whatever belongs to no operand is a guard.
  struct Snapshot {
    Tensor whole;
    Tensor view;
    std::vector<Tensor> operands;  // all that lie in `whole`
    std::vector<char> bytes;

    bool is_in(const Tensor& part, int64_t element) const;
    bool is_guard(int64_t element) const;
    std::string position(int64_t element) const;  // "[-1, 3]": counted from the view
    std::string value(int64_t element) const;
    // The first element that differs from `other`'s, among those in the view or else among the guards.
    std::optional<int64_t> first_change(const Snapshot& other, bool inside) const;
  };

  Snapshot snapshot(const Tensor& view, const std::vector<ops::Operand>& operands);
  // Puts the view back as it was, among guards that are finite: adding to NaN leaves no trace.
  void restore_with_finite_guards(const Snapshot& saved);

 private:
  Tensor quantized_weight(DType type, int64_t rows, int64_t cols);
  Tensor view_in(const Tensor& whole, int64_t rows, int64_t cols);

  Backend& tested_;
  Backend& trusted_;
  Random random_;
  std::vector<Tensor> wholes_;
};

}  // namespace temper
