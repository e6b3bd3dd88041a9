#pragma once

#include <span>

#include "base/random.h"
#include "quant/dtype.h"

namespace temper {

// Moves each value to one of its two neighbours in `type`, which is f16 or bf16, with the odds that keep its
// mean. So a change far below a step survives on average, where rounding to nearest erases it. A value that
// `type` holds stays as it is, and so does one beyond its range.
void round_stochastically(DType type, std::span<float> values, Random random);

}  // namespace temper
