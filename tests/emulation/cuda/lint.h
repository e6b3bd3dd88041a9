// What scripts/lint.sh gives clang-tidy for each kernel header, which it names in KERNEL_HEADER: the parts of
// a kernel's text in their order, with one value for each of the launchers' constants.

#define __CUDA_ARCH__ 900
#define WAVE 32
#define THREADS 128

#define BLOCK_M 64
#define BLOCK_N 128
#define BLOCK_K 32
#define WAVES_M 1
#define WAVES_N 4
#define STAGES 2
#define VIA_REGISTERS 1
#define WEIGHT_TYPE 1
#define WEIGHT_TYPES 0x1ff
#define TOKENS 1
#define EARLY_START 1
#define RESIDENT_GROUPS 2
#define VECS_PER_THREAD 2
#define A_K_FIRST 0
#define B_K_FIRST 1

#define HEAD_SIZE 100
#define STEP 32
#define OUT_TILES 4
#define OWNED 2
#define HELD_TILES 3
#define SPILLED_TILES 2

#define LORAS 2
#define STRIP 128
#define RANK_TILES 1
#define PARTIAL_SUMS 1
#define KEPT 2
#define ACTIVATION 1
#define SOFT_CAP 1
#define BIN_BITS 4
#define LISTED 6
#define USED_ROWS 8

// clang-format off
#include "emulation/cuda/prefix.h"
#include "backend/gpu/cuda/prelude/language.h"
#include "backend/gpu/kernels/common.h"
#include "backend/gpu/kernels/activations.h"
#include "backend/gpu/kernels/image_params.h"
#include "backend/gpu/kernels/matrix_params.h"
#include "backend/gpu/kernels/params.h"
namespace plain {
#include "backend/gpu/kernels/plain_tiles.h"
}
#include "backend/gpu/cuda/prelude/tiles.h"
#include "backend/gpu/kernels/blocks.h"
#include "backend/gpu/kernels/codes.h"
#include KERNEL_HEADER
// clang-format on
