// With blaslt/blaslt.cpp, stands in for libcublasLt.so.13.

#include "backend/gpu/cuda/cublas_api.h"
#include "backend/gpu/module/blaslt_api.h"
#include "emulation/blaslt/dialect.h"

namespace temper::emulator {

const BlasLtDialect& dialect() {
  using namespace gpu::cuda::cublas;
  static const BlasLtDialect nvidias{
      .name = "cuBLASLt",
      .invalid_value = 7,
      .f32 = kFloat,
      .bf16 = kBfloat16,
      .compute_in_f32 = kComputeInFloat,
      .as_stored = kAsStored,
      .transposed = kTransposed,
      .transpose_a = kTransposeA,
      .transpose_b = kTransposeB,
      .max_workspace = kMaxWorkspace,
      .alignment = 256,
      .checks_kernels = true,
      .suggest = [](void* to, uint64_t kernel,
                    size_t bytes) { *static_cast<gpu::blaslt::Suggestion*>(to) = {{kernel}, bytes}; },
      .extras = {
          {kE4M3, kFastSums, kScaleModeA, kScalesOfA, kScaleForEachRow, kReductionSchemes, kAlignmentA}}};
  return nvidias;
}

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusString(int /*status*/) { return "an invalid value was given"; }

}  // extern "C"

}  // namespace temper::emulator
