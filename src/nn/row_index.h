#pragma once

#include "nn/tape.h"

namespace temper::nn {

// A choice among an activation's rows, in which a row may come any number of times. An empty one chooses
// every row as it is.
struct RowIndex {
  Tensor index;            // as in ops::GatherRows
  Tensor starts, members;  // as in ops::SumRows; only a backward pass needs them
  int64_t capacity = 0;    // of the chosen rows, if that is not the tape's

  explicit operator bool() const { return static_cast<bool>(index); }

  // An uninitialised matrix for the chosen rows of one like `x`.
  Tensor room(Tape& tape, const Tensor& x) const;
  // The chosen rows of x.
  Tensor gather(Tape& tape, const Tensor& x) const;
  // Where to put the gradient of the chosen rows, so that sum_into() brings it to `grad`.
  Tensor gradient_for(Tape& tape, const Tensor& grad) const { return index ? room(tape, grad) : grad; }
  void sum_into(Tape& tape, const Tensor& of_chosen, const Tensor& grad) const;
};

Var gather_rows(Tape& tape, const Var& x, const RowIndex& rows);

// The tokens of a prefix tree are stored once, but an op that goes along sequences needs each one whole: a
// path from the root. Without a tree, both indices are empty.
struct Paths {
  RowIndex of_tokens;  // the token at each place of the paths, which lie end to end
  RowIndex firsts;     // each token's first place
  Tensor positions;    // of each place in its sequence, if a block has state for each sequence

  // The gradient of every place, from that of the tokens whose values firsts.gather() took.
  Tensor spread(Tape& tape, const Tensor& grad) const;
};

}  // namespace temper::nn
