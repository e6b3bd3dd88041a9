#pragma once

#include "nn/tape.h"

namespace temper::nn {

// x + y, in the place of x, whose value nothing else may need. If x has no value, neither has the sum.
Var add_in_place(Tape& tape, const Var& x, const Var& y);

struct Normed {
  Var sum;  // x + residual
  Var out;
};

// `residual` may be empty.
Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon);

}  // namespace temper::nn
