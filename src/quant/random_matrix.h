#pragma once

#include "base/random.h"
#include "quant/host_tensor.h"

namespace temper {

// A matrix of any quantised type, also of one that is only read, for checks. Its values are about 1 in size,
// and its blocks and rows differ in scale.
HostTensor random_quantized(DType type, int64_t rows, int64_t cols, Random& random);

}  // namespace temper
