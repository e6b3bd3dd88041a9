#pragma once

#include "nn/tape.h"

// The ops without trained parameters, each with its backward step. backend/ops.h defines what they compute.
namespace temper::nn {

Var gather_rows(Tape& tape, const Var& table, const Tensor& index);

// x + y, in the place of x, whose value nothing else may need. If x has no value, neither has the sum.
Var add_in_place(Tape& tape, const Var& x, const Var& y);

struct Normed {
  Var sum;  // x + residual
  Var out;
};

// `residual` may be empty.
Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon);

// Queries, keys and values, side by side.
struct QkvColumns {
  Columns q, k, v;
};

// Rotates the queries and keys in `qkv`, whose value nothing else may need. `rotation` lacks only its `x`.
Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation);

// `pattern` gives the key ranges, the head size and the scale. Where no gradient is wanted, it may also give
// other keys and values.
Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern);

// What is asked of the output head. The tensors have a value for each row.
struct Targets {
  Tensor labels;
  Tensor gradient_scales;
  Tensor losses;      // the result
  int64_t chunk = 0;  // rows whose logits exist at one time
};

// Finds each row's loss for the logits `hidden head^T`. The gradient of sum(gradient_scales * losses) is
// found on the way, so the tape is ready for backward().
void cross_entropy_of_head(Tape& tape, const Var& hidden, const Tensor& head, const Targets& targets);

}  // namespace temper::nn
