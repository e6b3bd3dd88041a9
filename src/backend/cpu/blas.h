#pragma once

#include "backend/cpu/gemm.h"

namespace temper::cpu {

// The system's sgemm, on the calling thread. All three matrices hold floats, and `out` is not transposed.
void blas_gemm(const Product& product);

}  // namespace temper::cpu
