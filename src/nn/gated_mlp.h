#pragma once

#include "nn/linear.h"

namespace temper::nn {

// down(silu(gate(x)) * up(x)), plus `addend` if that is given. `gate_up` has those two projections. Both
// layers must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, const Var& x, const Var& addend,
              Result result);

}  // namespace temper::nn
