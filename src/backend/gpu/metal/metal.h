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

// What kernels need to know of a Mac that is not there: an M1 or, with `tensor_tiles`, an M5.
Chip typical_chip(bool tensor_tiles = false);

// With simdgroup matrices or, for Chip::tensor_tiles, with the neural accelerators.
Prelude prelude(bool tensor_tiles = false);
// Whether a kernel's text has the second kind, and so needs version 4.0 of the language.
bool has_tensor_tiles(const KernelText& text);
// The same kernel with the first kind.
KernelText without_tensor_tiles(KernelText text);

// The kernel that tells whether a prelude's tiles work on a GPU.
KernelText probe_text(bool tensor_tiles = false);
// Runs that kernel. Returns nullopt if the tiles work, or else one line on why not.
std::optional<std::string> probe_tiles(Driver& driver, bool tensor_tiles);

}  // namespace temper::gpu::metal
