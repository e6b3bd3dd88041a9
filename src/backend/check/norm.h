#pragma once

#include "backend/check/family.h"

namespace temper::cases {

// Near the end of the range in which bf16 holds every whole number.
constexpr float kFarFromZero = 250;
constexpr float kNormEpsilon = 0.01F;

// Adds the errors of grad_x, where each stretch of x that is as long as the weight has an RMS norm of its
// own.
void add_norm_gradient(ErrorModel& m, const HostMatrix& x, double epsilon);

// How some values are normalised.
struct Spread {
  double mean = 0;
  double inverse = 1;
  double drift = 0;  // the size of the mean's terms, once normalised

  double normed(double x) const { return abs(x - mean) * inverse; }
  // What the relative error of a sum applies to. The mean's error moves the variance too.
  double size(double x) const { return normed(x) + drift * (1 + normed(x)); }
};

// The spread of a block of `x`.
Spread spread_of(const HostMatrix& x, int64_t row, int64_t rows, int64_t col, int64_t cols, ops::Norm norm,
                 double epsilon);

}  // namespace temper::cases
