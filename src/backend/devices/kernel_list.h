#pragma once

#include <vector>

#include "backend/gpu/driver.h"

namespace temper {

// The text of every kernel that the table of op cases launches on `chip`, and of the tuner's shapes. A kernel
// joins every check that uses this list by having a case in that table.
std::vector<gpu::KernelText> kernels_of_table(const gpu::Chip& chip, const gpu::Prelude& prelude);

}  // namespace temper
