#pragma once

#include "nn/tape.h"

namespace temper::nn {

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

}  // namespace temper::nn
