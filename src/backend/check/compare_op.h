#pragma once

#include <optional>
#include <string>

#include "backend/check/operand_values.h"

namespace temper {

// For each element of each operand that `op` writes, how far from `wanted` a correct backend with this
// activation type may be. `before` holds the operands as the op found them. For 8-bit codes it is
// the one difference that is allowed, with its sign.
OperandValues tolerances_of(ops::Op op, DType activation, const OperandValues& before,
                            const OperandValues& wanted);

// Runs `op` on `tested`, which has prepared it, and on copies of its operands on `trusted`, another backend
// whose activation type is f32. Returns nullopt if the results differ by no more than rounding can explain,
// or else one line: "out[3, 17] is 0.5 where cpu gives 0.25 (tolerance 0.002)". NaN agrees with nothing.
std::optional<std::string> compare_op(ops::Op op, Backend& tested, Backend& trusted);

}  // namespace temper
