#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "system/shared_library.h"

// The part of cuBLASLt that we use. tests/verify/test_nvidia_headers.py compares each line that ends in one
// of NVIDIA's names with their headers.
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

using Algorithm = std::array<uint64_t, 8>;

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

struct Api {
  SharedLibrary library;
  size_t (*version)() = library["cublasLtGetVersion"];
  const char* (*status_text)(int) = library["cublasLtGetStatusString"];
  int (*create)(void**) = library["cublasLtCreate"];
  int (*destroy)(void*) = library["cublasLtDestroy"];
  int (*create_layout)(void**, int, uint64_t, uint64_t, int64_t) = library["cublasLtMatrixLayoutCreate"];
  int (*destroy_layout)(void*) = library["cublasLtMatrixLayoutDestroy"];
  int (*create_product)(void**, int, int) = library["cublasLtMatmulDescCreate"];
  int (*set_product)(void*, int, const void*, size_t) = library["cublasLtMatmulDescSetAttribute"];
  int (*destroy_product)(void*) = library["cublasLtMatmulDescDestroy"];
  int (*create_preference)(void**) = library["cublasLtMatmulPreferenceCreate"];
  int (*set_preference)(void*, int, const void*, size_t) = library["cublasLtMatmulPreferenceSetAttribute"];
  int (*destroy_preference)(void*) = library["cublasLtMatmulPreferenceDestroy"];
  int (*suggest)(void*, void*, void*, void*, void*, void*, void*, int, Suggestion*,
                 int*) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*,
                  void*, void*, void*, const Algorithm*, void*, size_t, void*) = library["cublasLtMatmul"];
};

}  // namespace temper::gpu::cuda::cublas
