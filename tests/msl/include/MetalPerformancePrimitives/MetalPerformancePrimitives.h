#pragma once

// The emulator's stand-in, which here checks only the types.
#define EMULATED_TENSORS
#include "../../../emulation/metal/include/MetalPerformancePrimitives/MetalPerformancePrimitives.h"
