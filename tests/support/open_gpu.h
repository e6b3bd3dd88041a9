#pragma once

#include <memory>
#include <utility>

#include "backend/gpu/gpu_backend.h"

namespace temper::gpu {

// The portable kernels alone, with no libraries and no self-check.
inline std::unique_ptr<Backend> open_gpu(std::unique_ptr<Driver> driver) {
  return std::make_unique<GpuBackend>(share(std::move(driver)), GpuOptions{});
}

}  // namespace temper::gpu
