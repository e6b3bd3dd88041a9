#pragma once

#include <algorithm>
#include <cmath>

#include "backend/check/operand_values.h"

// What a correct backend may lose in each op, derived from the precision of its steps.
namespace temper::tolerance {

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

// A matrix that an op finds on its way, and how far each element may be from that.
struct Inexact {
  HostMatrix value;
  HostMatrix error;

  Inexact transposed() const { return {tolerance::transposed(value), tolerance::transposed(error)}; }
};

// Of row i of x times row j of w. The errors of x are mostly roundings, whose sum exceeds four times the root
// of their bounds' squares less than once in 10^10.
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

  Inexact once_rounded(const HostMatrix& value, HostMatrix error) const {
    for (size_t i = 0; i < error.values.size(); ++i) error.values[i] += act_rounding * abs(value.values[i]);
    return {value, std::move(error)};
  }
};

// Each adds to `m.errors` what the op may lose before its results are stored.
void add_errors(ErrorModel& m, const ops::GatherRowsBackward& op);
void add_errors(ErrorModel& m, const ops::Matmul& op);
void add_errors(ErrorModel& m, const ops::RmsNorm& op);
void add_errors(ErrorModel& m, const ops::RmsNormBackward& op);
void add_errors(ErrorModel& m, const ops::HeadNorm& op);
void add_errors(ErrorModel& m, const ops::HeadNormBackward& op);
void add_errors(ErrorModel& m, const ops::Rope& op);
void add_errors(ErrorModel& m, const ops::ScaleBiasCap& op);
void add_errors(ErrorModel& m, const ops::Dropout& op);
void add_errors(ErrorModel& m, const ops::SwiGlu& op);
void add_errors(ErrorModel& m, const ops::SwiGluBackward& op);
void add_errors(ErrorModel& m, const ops::LoraBackward& op);
void add_errors(ErrorModel& m, const ops::Attention& op);
void add_errors(ErrorModel& m, const ops::AttentionBackward& op);
void add_errors(ErrorModel& m, const ops::CachedAttention& op);
void add_errors(ErrorModel& m, const ops::CrossEntropy& op);
void add_errors(ErrorModel& m, const ops::SumOfSquares& op);
void add_errors(ErrorModel& m, const ops::AdamW& op);
void add_errors(ErrorModel& m, const ops::Project& op);
void add_errors(ErrorModel& m, const ops::StoreKeys& op);
void add_errors(ErrorModel& m, const ops::LogitPenalty& op);
void add_errors(ErrorModel& m, const ops::Modulate& op);
void add_errors(ErrorModel& m, const ops::ModulateBackward& op);
void add_errors(ErrorModel& m, const ops::Activate& op);
void add_errors(ErrorModel& m, const ops::ActivateBackward& op);
void add_errors(ErrorModel& m, const ops::Softmax& op);
void add_errors(ErrorModel& m, const ops::GroupNorm& op);

// These lose nothing.
inline void add_errors(ErrorModel& /*m*/, const ops::Copy& /*op*/) {}
inline void add_errors(ErrorModel& /*m*/, const ops::Clear& /*op*/) {}
inline void add_errors(ErrorModel& /*m*/, const ops::GatherRows& /*op*/) {}
inline void add_errors(ErrorModel& /*m*/, const ops::Sample& /*op*/) {}

}  // namespace temper::tolerance
