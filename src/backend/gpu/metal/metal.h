#pragma once

#include <memory>

#include "backend/gpu/driver.h"

// Apple's GPUs: M1 and later, on macOS 14 and later. The first device's id is "metal".
namespace temper::gpu::metal {

Survey survey();
std::unique_ptr<Driver> open(int index);

}  // namespace temper::gpu::metal
