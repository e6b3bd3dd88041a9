#pragma once

#include <array>

#include "nn/linear.h"
#include "nn/parameters.h"
#include "nn/tape.h"

// The functions of activations that blocks call. Each runs ops, and records its backward step on the tape.
namespace temper::nn {

// An embedding or an output head, [entries, width], which a tuning may replace whole.
struct Table {
  std::string name;  // the module's path in the checkpoint
  int64_t entries = 0;
  int64_t width = 0;
  Tensor weight;  // frozen; empty if the model keeps it on the host
  Parameter replacement;

  Parameter in_use() const { return replacement.working ? replacement : Parameter{.working = weight}; }
};

// table[index], where the table is an activation.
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

// down(activation(gate(x)) * up(x)), plus `addend` if that is given. Linear::halves splits gate_up's
// output. The two layers must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, ops::Activation activation, const Var& x,
              const Var& addend, Result result);

// Only image transformers take the rest.

// adaLN's vectors, side by side in one row. Each must be used exactly once, since a backward step writes its
// gradient in place.
struct Modulation {
  Var row;
  int64_t scale = 0;   // the vectors' places in the row
  int64_t shift = -1;  // -1 for none
};

// `op` gives the norm, its weight and the factor.
Var modulate(Tape& tape, const Var& x, const Modulation& by, ops::Modulate op, const Var& addend = {});

// activation(x), after the columns of `before` if that is given. The backward step overwrites the value of x.
Var activate(Tape& tape, const Var& x, ops::Activation activation, const Var& before = {});

// For a second linear layer on the same input, which needs spare columns of its own.
Var copy_of(Tape& tape, const Var& x);

// Views of the first `count` rows and of the rest. A part that is not used has no gradient.
std::array<Var, 2> split_rows(Tape& tape, const Var& x, int64_t count);
Var join_rows(Tape& tape, const std::array<Var, 2>& parts);

}  // namespace temper::nn
