#pragma once

#include "backend/check/operand_values.h"

namespace temper {

// For each element of each operand that `op` writes, how far from `wanted` a correct backend with this
// activation type may be. `before` holds the operands as the op found them. For 8-bit codes it is
// the one difference that is allowed, with its sign.
OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted);

}  // namespace temper
