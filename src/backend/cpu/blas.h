#pragma once

#include "backend/cpu/gemm.h"

// The GEMM library: Accelerate on macOS and oneDNN elsewhere.
namespace temper::cpu {

bool blas_is_faster(const Product& product);

// Does what gemm() does. The library takes only f32, so any other b is widened a block at a time.
void blas_gemm(const Product& product, PackedBlock& widened);

}  // namespace temper::cpu
