#pragma once

#include "backend/check/family.h"

namespace temper::cases {

// Adds the errors of grad_x, where each stretch of x that is as long as the weight has an RMS norm of its
// own.
void add_norm_gradient(ErrorModel& m, const HostMatrix& x, double epsilon);

}  // namespace temper::cases
