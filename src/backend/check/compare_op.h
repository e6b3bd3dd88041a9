#pragma once

#include <optional>
#include <string>

#include "backend/backend.h"

namespace temper {

// Runs `op` on `tested`, which has prepared it, and on copies of its operands on `trusted`, another backend
// whose activation type is f32. Returns nullopt if the results differ by no more than rounding can explain,
// or else one line: "out[3, 17] is 0.5 where cpu gives 0.25 (tolerance 0.002)". NaN agrees with nothing.
std::optional<std::string> compare_op(ops::Op op, Backend& tested, Backend& trusted);

}  // namespace temper
