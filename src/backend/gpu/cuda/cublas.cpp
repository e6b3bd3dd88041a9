#include "backend/gpu/cuda/cublas_api.h"
#include "backend/gpu/cuda/libraries.h"
#include "backend/gpu/module/blaslt.h"

namespace temper::gpu::cuda {

std::shared_ptr<Library> open_cublas(const SharedLibrary& library, ModuleDriver& driver) {
  using namespace cublas;
  // FP8 with a scale for each row came in this version, and only for sm_90.
  constexpr size_t kFirstWithRowScales = 120900;
  const Api api{library};
  blaslt::Dialect dialect{.name = "cuBLASLt " + dotted_version(api.version()),
                          .status_text = api.status_text,
                          .f32 = kFloat,
                          .bf16 = kBfloat16,
                          .compute_in_f32 = kComputeInFloat,
                          .as_stored = kAsStored,
                          .transposed = kTransposed,
                          .transpose_a = kTransposeA,
                          .transpose_b = kTransposeB,
                          .max_workspace = kMaxWorkspace,
                          // The other split-K reductions round each partial sum to the output's type.
                          .preferences = {{kReductionSchemes, kReduceInWorkspace},
                                          {kAlignmentA, 16},
                                          {kAlignmentB, 16},
                                          {kAlignmentC, 16},
                                          {kAlignmentD, 16}},
                          .checks_kernels = true};
  if (driver.chip().target == "sm_90" && api.version() >= kFirstWithRowScales) {
    dialect.fp8 = {.e4m3 = kE4M3,
                   .fast_sums = kFastSums,
                   .scale_mode_a = kScaleModeA,
                   .scale_mode_b = kScaleModeB,
                   .scales_of_a = kScalesOfA,
                   .scales_of_b = kScalesOfB,
                   .scale_for_each_row = kScaleForEachRow};
  }
  return blaslt::open({library, "cublasLt"}, std::move(dialect), driver);
}

}  // namespace temper::gpu::cuda
