// What scripts/lint.sh gives clang-tidy for AMD's prelude, which it reads as HIP for gfx1100.

#define WAVE 32
#define THREADS 128

// clang-format off

#include "backend/gpu/hip/prelude/language.h"
#include "backend/gpu/kernels/common.h"
#include "backend/gpu/hip/prelude/tiles.h"
}  // the namespace that ENTRY would close
// clang-format on
