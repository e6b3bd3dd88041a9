#pragma once

#include <memory>

#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/library.h"

namespace temper {

// The opened library, if its large products are faster on this GPU than the portable kernels', or else null.
// The first run times both, in under 200 MB, and keeps the verdict beside the kernels; a library that has
// lost is not even loaded again. With TEMPER_TUNE=0 nothing is timed, and only a library that the user has
// named is used.
std::shared_ptr<gpu::Library> open_if_faster(const std::shared_ptr<gpu::Gpu>& device,
                                             const gpu::Contender& contender);

}  // namespace temper
