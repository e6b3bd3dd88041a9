#pragma once

#include <memory>

#include "backend/gpu/compile/compiler.h"
#include "backend/gpu/driver.h"
#include "backend/reading.h"

// NVIDIA GPUs, through the driver's libcuda and NVRTC.
namespace temper::gpu::cuda {

Survey survey();
std::unique_ptr<Driver> open(int index);

// The device's UUID, or that of its MIG instance, without NVML's "GPU-" or "MIG-".
std::string identity(int index);
// Through NVML, which comes with the driver.
Sensor open_sensor(int index);

Prelude prelude();

// NVRTC for a compute capability (90 for sm_90), of a major version no newer than the driver's, since an
// older driver cannot load what it makes. Throws an Error that says how to install it.
Compiler open_compiler(int capability, int driver_major_version);

}  // namespace temper::gpu::cuda
