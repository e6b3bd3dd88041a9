#pragma once

#include <cstddef>

#include "backend/gpu/gpu_backend.h"
#include "ops/ops.h"

// The first run on a chip times the large GEMM's few block shapes, and the choice is kept on disk beside the
// kernels. All shapes give the same bits, and one that is seen not to is never chosen.
namespace temper::gpu {

// Which of matmul_shapes(gpu.chip, kLarge, false) to use for weights of this type, in kNT or kNN. The first
// call for a type may compile and run kernels, in 64 MB of its own. TEMPER_TUNE=0 makes it the default.
size_t tuned_matmul_shape(Gpu& gpu, ops::Layout layout, DType weight);

}  // namespace temper::gpu
