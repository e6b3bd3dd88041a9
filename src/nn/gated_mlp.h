#pragma once

#include "nn/linear.h"

namespace temper::nn {

// down(activation(gate(x)) * up(x)), plus `addend` if that is given. `gate_up` gives both, as Linear::halves
// says. Both layers must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, ops::Activation activation, const Var& x,
              const Var& addend, Result result);

}  // namespace temper::nn
