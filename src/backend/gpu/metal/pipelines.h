#pragma once

#include <span>
#include <vector>

#include "backend/gpu/driver.h"
#include "backend/gpu/metal/objc.h"

namespace temper::gpu::metal {

// Each handle is an MTLComputePipelineState that can run its text's threads in waves of chip.wave. Apple's
// compiler has a process and a disk cache of its own, so we keep neither.
std::vector<BuiltKernel> build_pipelines(Id device, const Chip& chip, std::span<const KernelText> texts);

}  // namespace temper::gpu::metal
