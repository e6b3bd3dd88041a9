#pragma once

#include <algorithm>
#include <cmath>

#include "backend/check/operand_values.h"

// What a correct backend may lose in each op, derived from the precision of its steps.
namespace temper::cases {

using std::abs;

// One f32 operation on each of the two backends, or one that truncates, as matrix units do.
constexpr double kF32Step = 0x1p-23;
// A short formula with an approximate exponential, division or root in it.
constexpr double kFormulaError = 16 * kF32Step;
// Backends may flush subnormal numbers to zero, and then multiply them.
constexpr double kNegligible = 1e-30;

// The relative error of storing a number.
inline double rounding_of(DType type) { return type == DType::kBF16 ? 0x1p-8 : kF32Step; }

// The error of an f32 sum, relative to the sum of its terms' magnitudes. Roundings add up as a random walk.
inline double sum_error(int64_t terms) {
  return kFormulaError + std::sqrt(static_cast<double>(terms)) * kF32Step;
}

inline double largest_in_row(const HostMatrix& matrix, int64_t row) {
  double largest = 0;
  for (int64_t col = 0; col < matrix.cols; ++col) largest = std::max(largest, abs(matrix(row, col)));
  return largest;
}

struct Dot {
  double value = 0;
  double magnitude = 0;  // of the terms
};

inline Dot dot(const HostMatrix& a, int64_t a_row, int64_t a_col, const HostMatrix& b, int64_t b_row,
               int64_t b_col, int64_t count) {
  Dot result;
  for (int64_t i = 0; i < count; ++i) {
    const double term = a(a_row, a_col + i) * b(b_row, b_col + i);
    result.value += term;
    result.magnitude += abs(term);
  }
  return result;
}

inline HostMatrix transposed(const HostMatrix& matrix) {
  HostMatrix result{matrix.cols, matrix.rows, matrix.values};
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i)
    result(i % matrix.cols, i / matrix.cols) = matrix.values[i];
  return result;
}

inline double capped(double z, double cap) { return cap > 0 ? cap * std::tanh(z / cap) : z; }
// A tanh that is made from an exponential has an absolute error.
inline double cap_error(double cap) { return cap * kFormulaError; }

// An activation at one point, and the errors of finding it there in f32.
struct Activated {
  double value, error, slope_error;
};

Activated activated(ops::Activation activation, double gate);
// What a gate's activation multiplies.
double gated_factor(ops::Activation activation, double up);

// A matrix that an op finds on its way, and how far each element may be from that.
struct Inexact {
  HostMatrix value;
  HostMatrix error;

  static Inexact exactly(const HostMatrix& value) {
    return {value, {value.rows, value.cols, std::vector<double>(value.values.size())}};
  }
  Inexact transposed() const { return {cases::transposed(value), cases::transposed(error)}; }
};

// The error of row i of x times row j of w. The errors of x are mostly roundings, whose sum exceeds four
// times the root of their bounds' squares less than once in 10^10.
inline double product_error(const Inexact& x, int64_t i, const HostMatrix& w, int64_t j) {
  double magnitude = 0, worst = 0, squares = 0;
  for (int64_t k = 0; k < w.cols; ++k) {
    const double bound = x.error(i, k) * abs(w(j, k));
    magnitude += abs(x.value(i, k) * w(j, k));
    worst += bound;
    squares += bound * bound;
  }
  return sum_error(w.cols) * magnitude + std::min(worst, 4 * std::sqrt(squares));
}

struct ErrorModel {
  double act_rounding;
  const OperandValues& before;
  const OperandValues& wanted;
  OperandValues& errors;

  template <class ErrorAt>
  void add(std::string_view name, ErrorAt error_at) {
    HostMatrix& error = errors.at(name);
    for (int64_t row = 0; row < error.rows; ++row) {
      for (int64_t col = 0; col < error.cols; ++col) error(row, col) += error_at(row, col);
    }
  }

  void add_relative(std::string_view name, double relative, const HostMatrix& to) {
    add(name, [&](int64_t row, int64_t col) { return relative * abs(to(row, col)); });
  }

  // The bound of an op that derives none: for each result, one rounding to act on the way and the longest sum
  // that the operands allow, both relative to the largest value of its row. It does not cover cancellation.
  void add_default();

  Inexact once_rounded(const HostMatrix& value, HostMatrix error) const {
    for (size_t i = 0; i < error.values.size(); ++i) error.values[i] += act_rounding * abs(value.values[i]);
    return {value, std::move(error)};
  }
};

// Adds the errors of x's gradient, where each stretch of x that is as long as the weight has its own RMS
// norm, and each term has a relative error of `rounding`.
void add_norm_gradient(HostMatrix& error, const HostMatrix& x, const HostMatrix& weight,
                       const HostMatrix& grad_out, double epsilon, double rounding);
// Adds the errors of the fused LoRA products whose operands' names start with `name`.
void add_lora_errors(ErrorModel& m, const std::string& name, const ops::LoraOutputGradient& lora,
                     const Inexact& dy);

// The same for the products with a layer's input. They take no account of a mask, which only removes terms.
void add_lora_errors(ErrorModel& m, const ops::LoraInput& lora, const Inexact& x);
void add_lora_errors(ErrorModel& m, const ops::LoraInputGradient& lora, const Inexact& x);

// The size of an optional operand's element.
inline double size_or(const ErrorModel& m, std::string_view name, int64_t row, int64_t col, double missing) {
  const auto found = m.before.find(name);
  return found == m.before.end() ? missing : abs(found->second(row, col));
}

}  // namespace temper::cases
