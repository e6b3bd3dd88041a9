#pragma once

#include <algorithm>
#include <array>

#include "nn/linear.h"
#include "nn/parameters.h"
#include "nn/row_index.h"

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

// scale * table[index]. The table is frozen unless it has a gradient.
Var embed(Tape& tape, const Parameter& table, const Tensor& index, float scale);

// x + y, in the place of x, whose value nothing else may need. If x has no value, neither has the sum.
Var add_in_place(Tape& tape, const Var& x, const Var& y);

struct Normed {
  Var sum;  // sum_scale * (branch_norm(x) + residual)
  Var out;
};

struct NormOptions {
  float sum_scale = 1;          // needs a residual
  bool for_product = false;     // a linear layer takes the result, so in FP8 the norm rounds it too
  ops::BranchNorm branch_norm;  // needs a residual
};

// `residual` may be empty.
Normed add_rms_norm(Tape& tape, const Var& x, const Var& residual, const Tensor& weight, float epsilon,
                    const NormOptions& options = {});

// The RMS norm of x, plus `addend`.
Var rms_norm_plus(Tape& tape, const Var& x, const ops::BranchNorm& norm, const Var& addend);

// x * factor, in the place of x, whose value nothing else may need.
Var scale_in_place(Tape& tape, const Var& x, float factor);

struct ColumnsOf {
  Var matrix;
  Columns columns;
};

// A copy of these columns side by side, each part starting on a multiple of kRowAlignment.
Var join_columns(Tape& tape, const std::vector<ColumnsOf>& parts);

// activation(gate) * x. The backward step overwrites the value of `gate`.
Var gated(Tape& tape, const Var& gate, const Var& x, ops::Activation activation);

// Queries, keys and values, side by side. The last two may have no columns.
struct QkvColumns {
  Columns q, k, v;

  static QkvColumns of_widths(int64_t q_width, int64_t kv_width);  // laid out as join_columns() does
  Columns kv() const { return {k.first, v.end() - k.first}; }
  int64_t end() const { return std::max({q.end(), k.end(), v.end()}); }
};

// Where a gate follows each head of the queries: a copy of `qkv` without the gates, and the gates.
std::array<Var, 2> split_gates(Tape& tape, const Var& qkv, const QkvColumns& columns, int64_t head_size);

// RoPE in halves for queries and keys, which may follow their norm. The queries may have a table of their
// own.
struct HeadRotation {
  Tensor table, q_table, positions;
};

// A copy of `qkv` with each head normalised, in those of the three that have a weight.
Var norm_heads(Tape& tape, const Var& qkv, const QkvColumns& columns, const std::array<Tensor, 3>& weights,
               float epsilon, const HeadRotation& rotation = {});

// Rotates the queries and keys in `qkv`, whose value nothing else may need. `rotation` lacks only its `x`.
// The queries may have a table of their own.
Var rope_in_place(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Rope rotation,
                  const Tensor& q_table = {});

// All optional.
struct AttentionExtras {
  Tensor sinks;
  Var kv;         // a matrix of their own for the keys and values, whose rows need not be the queries'
  RowIndex keys;  // the rows of keys and values that the ranges count
};

// `pattern` gives the key ranges, the head size, the scale and the cap.
Var attention(Tape& tape, const Var& qkv, const QkvColumns& columns, ops::Attention pattern,
              const AttentionExtras& extras = {});

// down(activation(gate(x)) * up(x)), plus `addend` if that is given. Linear::halves splits gate_up's
// output. The two layers must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, ops::Activation activation, const Var& x,
              const Var& addend, Result result);

// For a second linear layer on the same input, which needs spare columns of its own.
Var copy_of(Tape& tape, const Var& x);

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

// Views of the first `count` rows and of the rest. A part that is not used has no gradient.
std::array<Var, 2> split_rows(Tape& tape, const Var& x, int64_t count);
Var join_rows(Tape& tape, const std::array<Var, 2>& parts);

}  // namespace temper::nn
