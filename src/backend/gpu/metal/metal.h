#pragma once

#include <memory>
#include <optional>

#include "backend/gpu/driver.h"
#include "backend/reading.h"

// Apple's GPUs: M1 and later, on macOS 14 and later. A Mac has one, whose id is "metal".
namespace temper::gpu::metal {

Survey survey();
std::unique_ptr<Driver> open(int index);

// Memory and load, from IOKit. Temperature and power have no public source.
Sensor open_sensor(int index);

// The GPU's core count, from IOKit.
std::optional<int64_t> gpu_core_count();

Prelude prelude();

// The kernel that tells whether prelude().tiles works on a GPU.
KernelText probe_text();
// Runs that kernel. Returns nullopt if the tiles work, or else one line on why not.
std::optional<std::string> probe_tiles(Driver& driver);

}  // namespace temper::gpu::metal
