#pragma once

#include "nn/linear.h"

namespace temper::nn {

// down(activation(gate(x)) * up(x)), plus `addend` if that is given. Linear::halves splits gate_up's
// output. The two layers must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, ops::Activation activation, const Var& x,
              const Var& addend, Result result);

}  // namespace temper::nn
