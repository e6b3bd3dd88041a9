#pragma once

#include <string>

#include "system/shared_library.h"

namespace temper::gpu::hip {

// The runtime and the compiler come from one folder: a runtime may not load what another release compiles.
struct Installation {
  SharedLibrary runtime;
  SharedLibrary compiler;
  std::string version;  // "6.3.42134"
};

// Looks only in $TEMPER_ROCM if that is set. Throws an Error that says what to install.
Installation find_installation();

}  // namespace temper::gpu::hip
