#pragma once

#include <memory>
#include <string_view>

#include "backend/gpu/compile/compiler.h"
#include "backend/gpu/driver.h"
#include "backend/gpu/library.h"
#include "backend/gpu/module/nccl.h"
#include "backend/reading.h"
#include "base/files.h"
#include "system/shared_library.h"

// AMD GPUs, through libamdhip64 and hipRTC of ROCm 6 or later.
namespace temper::gpu::hip {

Survey survey();  // ids are "rocm:N"
std::unique_ptr<Driver> open(int index);

// The device's PCI address, with its partition as the function.
std::string identity(int index);
// From the amdgpu driver's files under `root`.
Sensor open_sensor(int index, const Path& root = "/");

Prelude prelude();

// hipBLASLt, for a driver from open(). TEMPER_HIPBLASLT may give its path, or be "off".
Libraries open_libraries(Driver& opened);

// The runtime and the compiler come from one folder: a runtime may not load what another release compiles.
struct Installation {
  SharedLibrary runtime;
  SharedLibrary compiler;
  std::string version;  // "6.3.42134"
  int major = 0, minor = 0;
};

// Looks only in $TEMPER_ROCM if that is set. Throws an Error that says what to install.
Installation find_installation();
// Only beside the runtime, since another RCCL would load a second one.
NcclCopies rccl_copies();

// What follows from a device's target ("gfx90a:sramecc+:xnack-") and wave width. The rest is left unset.
Chip chip_of(std::string_view target_id, int wave);

std::vector<std::string> compiler_options(const Chip& chip);

// hipRTC for a chip. Throws an Error that says how to install it.
Compiler open_compiler(const Chip& chip);

}  // namespace temper::gpu::hip
