#pragma once

#include "backend/gpu/kernels/codes.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"

namespace temper::gpu {

// For kernels/codes.h: WEIGHT_TYPE, and where the parts of a weight are.
int weight_type(DType type);
CodesParams codes_params(const Tensor& matrix);

int64_t blocks_of(const Tensor& out, const MatmulShape& shape);
// Those of kernels/matmul.h.
std::vector<Constant> matmul_constants(const MatmulShape& shape, ops::Layout layout, DType weight);
// Which of `count` shapes $TEMPER_GEMM_SHAPE asks for, if there is a choice.
std::optional<size_t> forced_matmul_shape(const Queue& queue, size_t count);

}  // namespace temper::gpu
