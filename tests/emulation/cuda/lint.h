// What scripts/lint.sh gives clang-tidy for each kernel header, which it names in KERNEL_HEADER. It defines
// the launchers' constants as the kernels' "Constants, such as:" comments do.

#define __CUDA_ARCH__ 900
#define __CUDA_ARCH_FEAT_SM90_ALL 1
#define WAVE 32
#define THREADS 128

// clang-format off
#include "emulation/cuda/prefix.h"
#include "backend/gpu/cuda/prelude/language.h"
#include "backend/gpu/kernels/common.h"
namespace plain {
#include "backend/gpu/kernels/plain_tiles.h"
}
#undef HAS_TALL_TILES
#include "backend/gpu/cuda/prelude/tiles.h"
#include KERNEL_HEADER
// clang-format on
