#pragma once

#include "system/shared_library.h"

// What hipBLASLt adds to module/blaslt_api.h. tests/verify/test_vendor_headers.py compares each line that
// ends in one of AMD's names with their headers.
namespace temper::gpu::hip::hipblaslt {

constexpr int kFloat = 0;           // HIP_R_32F
constexpr int kBfloat16 = 14;       // HIP_R_16BF
constexpr int kComputeInFloat = 2;  // HIPBLAS_COMPUTE_32F
constexpr int kAsStored = 111;      // HIPBLAS_OP_N
constexpr int kTransposed = 112;    // HIPBLAS_OP_T
constexpr int kTransposeA = 0;      // HIPBLASLT_MATMUL_DESC_TRANSA
constexpr int kTransposeB = 1;      // HIPBLASLT_MATMUL_DESC_TRANSB
constexpr int kMaxWorkspace = 1;    // HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES

struct Api {
  SharedLibrary library;
  int (*version)(void* handle, int*) = library["hipblasLtGetVersion"];
};

}  // namespace temper::gpu::hip::hipblaslt
