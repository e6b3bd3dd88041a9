#pragma once

#include <array>

#include "nn/tape.h"

// The steps of the tape that only image transformers take.
namespace temper::nn {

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
