// What scripts/lint.sh gives clang-tidy for this vendor's prelude.

#define EMULATED_SIMDGROUP_MATRICES
#define EMULATED_TENSORS
#define WAVE 32
#define THREADS 128

// clang-format off
#include "emulation/metal/prefix.h"
#include "backend/gpu/metal/prelude/language.h"
#include "backend/gpu/kernels/common.h"
#include "backend/gpu/metal/prelude/lanes.h"
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
namespace tensors {
#include "backend/gpu/metal/prelude/tensor_tiles.h"
}
#include "backend/gpu/metal/prelude/tiles.h"
// clang-format on
