#pragma once

#include "nn/linear.h"

namespace temper::nn {

// As project() after an RMS norm, for a layer that may have more projections than ops::Project takes.
Tensor project_many(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& norm_weight,
                    float epsilon);

}  // namespace temper::nn
