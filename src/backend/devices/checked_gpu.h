#pragma once

#include <memory>

#include "backend/devices/devices.h"
#include "backend/gpu/library.h"

namespace temper {

// A GPU with a self-check, unless the options turn it off. Before an op first runs, its kernels are compared
// with the CPU on small cases, and the verdict is cached beside them. An op whose kernels do not build or are
// wrong moves to plain tiles, or else to the CPU, with a warning. A heavy op on the CPU is an Error instead,
// unless the options allow it. Libraries are tried in the same way, and what they fail moves to the portable
// kernels.
std::unique_ptr<Backend> open_checked_gpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options,
                                          gpu::Libraries libraries = {});

}  // namespace temper
