#pragma once

#include "backend/cpu/matrix.h"

namespace temper::cpu {

// Writes a view of a floating-point or quantised matrix to `to` as f32, with no gaps and stored the same way
// round, and returns that copy. Quantised values have the bits that quant/quantize.h gives.
Matrix decode(const Matrix& from, float* to);

}  // namespace temper::cpu
