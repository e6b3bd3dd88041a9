#pragma once

#include "nn/linear.h"

namespace temper::nn {

// down(silu(gate(x)) * up(x)), where `gate_up` has those two projections. Both must outlive the tape.
Var gated_mlp(Tape& tape, const Linear& gate_up, const Linear& down, const Var& x, Result result);

}  // namespace temper::nn
