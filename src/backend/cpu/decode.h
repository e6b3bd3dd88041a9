#pragma once

#include "backend/cpu/matrix.h"

namespace temper::cpu {

// Writes the values of a view of a quantised matrix to `to`, with no gaps and stored the same way round, and
// returns that copy. They have the bits that quant/quantize.h gives.
Matrix decode(const Matrix& from, float* to);

}  // namespace temper::cpu
