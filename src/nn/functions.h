#pragma once

#include "nn/tape.h"

// The ops without trained parameters, each with its backward step. backend/ops.h defines what they compute.
namespace temper::nn {

Var gather_rows(Tape& tape, const Var& table, const Tensor& index);

// x + y, in the place of x, whose value nothing else may need.
Var add_in_place(Tape& tape, const Var& x, const Var& y);

struct Normed {
  Var sum;  // x + residual
  Var out;
};

// `residual` may be empty.
Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon);

// Rotates x, whose value nothing else may need. `rotation` lacks only its `x`.
Var rope_in_place(Tape& tape, const Var& x, ops::Rope rotation);

// `pattern` gives the key ranges, the head size and the scale.
Var attention(Tape& tape, const Var& q, const Var& k, const Var& v, ops::Attention pattern);

// The backward step overwrites the values of `gate` and `up`.
Var swiglu(Tape& tape, const Var& gate, const Var& up);

// Each row's loss for the logits `hidden head^T`, which exist only a chunk of rows at a time. The gradient of
// gradient_scale * sum(losses) is found on the way, so the tape is ready for backward().
Tensor cross_entropy_of_head(Tape& tape, const Var& hidden, const Tensor& head, const Tensor& labels,
                             float gradient_scale);

}  // namespace temper::nn
