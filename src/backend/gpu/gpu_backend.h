#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/gpu/driver.h"

namespace temper::gpu {

struct GpuOptions {
  bool plain_tiles = false;  // even where the chip has a matrix unit
};

// The portable kernels on any vendor's driver.
std::unique_ptr<Backend> open_gpu(std::unique_ptr<Driver> driver, const GpuOptions& options = {});

}  // namespace temper::gpu
