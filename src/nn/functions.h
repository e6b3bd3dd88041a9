#pragma once

#include "nn/parameters.h"
#include "nn/tape.h"

// The ops other than linear layers, each with its backward step. ops/ops.h defines what they compute.
namespace temper::nn {

Var gather_rows(Tape& tape, const Var& table, const Tensor& index);

// scale * table[index]. The table is frozen unless it has a gradient.
Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale);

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

// A copy of `qkv` with each head of the queries and of the keys normalised.
Var norm_heads(Tape& tape, const Var& qkv, const QkvColumns& columns, const Tensor& q_weight,
               const Tensor& k_weight, float epsilon);

// Rotates the queries and keys in `qkv`, whose value nothing else may need. `rotation` lacks only its `x`.
Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation);

// `pattern` gives the key ranges, the head size, the scale and the cap.
Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern);

// What is asked of the output head. The tensors have a value for each row.
struct Targets {
  Tensor labels;
  Tensor gradient_scales;
  Tensor losses;      // the result
  int64_t chunk = 0;  // rows whose logits exist at one time
  Tensor likeliest;   // optional, i32: receives the token with the largest logit
};

// Finds each row's loss for the logits `cap(hidden head^T)`. The gradient of sum(gradient_scales * losses) is
// found on the way, so the tape is ready for backward().
void cross_entropy_of_head(Tape& tape, const Var& hidden, const Parameter& head, float soft_cap,
                           const Targets& targets);

}  // namespace temper::nn
