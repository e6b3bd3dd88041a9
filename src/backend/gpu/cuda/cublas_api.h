#pragma once

#include <cstddef>

#include "system/shared_library.h"

// What cuBLASLt adds to module/blaslt_api.h. tests/verify/test_vendor_headers.py compares each line that ends
// in one of NVIDIA's names with their headers.
namespace temper::gpu::cuda::cublas {

constexpr int kFloat = 0;              // CUDA_R_32F
constexpr int kBfloat16 = 14;          // CUDA_R_16BF
constexpr int kE4M3 = 28;              // CUDA_R_8F_E4M3
constexpr int kComputeInFloat = 68;    // CUBLAS_COMPUTE_32F
constexpr int kAsStored = 0;           // CUBLAS_OP_N
constexpr int kTransposed = 1;         // CUBLAS_OP_T
constexpr int kTransposeA = 3;         // CUBLASLT_MATMUL_DESC_TRANSA
constexpr int kTransposeB = 4;         // CUBLASLT_MATMUL_DESC_TRANSB
constexpr int kScalesOfA = 17;         // CUBLASLT_MATMUL_DESC_A_SCALE_POINTER
constexpr int kScalesOfB = 18;         // CUBLASLT_MATMUL_DESC_B_SCALE_POINTER
constexpr int kFastSums = 25;          // CUBLASLT_MATMUL_DESC_FAST_ACCUM
constexpr int kScaleModeA = 31;        // CUBLASLT_MATMUL_DESC_A_SCALE_MODE
constexpr int kScaleModeB = 32;        // CUBLASLT_MATMUL_DESC_B_SCALE_MODE
constexpr int kScaleForEachRow = 3;    // CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
constexpr int kMaxWorkspace = 1;       // CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
constexpr int kReductionSchemes = 3;   // CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
constexpr int kAlignmentA = 5;         // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES
constexpr int kAlignmentB = 6;         // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES
constexpr int kAlignmentC = 7;         // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES
constexpr int kAlignmentD = 8;         // CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES
constexpr int kReduceInWorkspace = 2;  // CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE

struct Api {
  SharedLibrary library;
  size_t (*version)() = library["cublasLtGetVersion"];
  const char* (*status_text)(int) = library["cublasLtGetStatusString"];
};

}  // namespace temper::gpu::cuda::cublas
