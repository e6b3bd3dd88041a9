// With blaslt/blaslt.cpp, stands in for libhipblaslt.so.1. The values are from AMD's headers, not the
// driver's.

#include <array>

#include "emulation/blaslt/dialect.h"

namespace temper::emulator {
namespace {

// hipblasLtMatmulHeuristicResult_t
struct HeuristicResult {
  std::array<uint64_t, 2> data;
  size_t max_workspace_bytes;
  size_t workspace_size;
  int state;
  float waves_count;
  std::array<int, 4> reserved;
};

}  // namespace

const BlasLtDialect& dialect() {
  static const BlasLtDialect amds{.name = "hipBLASLt",
                                  .invalid_value = 3,
                                  .f32 = 0,
                                  .bf16 = 14,
                                  .compute_in_f32 = 2,
                                  .as_stored = 111,
                                  .transposed = 112,
                                  .transpose_a = 0,
                                  .transpose_b = 1,
                                  .max_workspace = 1,
                                  .alignment = 16,
                                  .checks_kernels = false,
                                  .suggest = [](void* to, uint64_t kernel, size_t bytes) {
                                    *static_cast<HeuristicResult*>(to) = {{kernel}, bytes, bytes};
                                  }};
  return amds;
}

extern "C" int hipblasLtGetVersion(void* handle, int* version) {
  constexpr int kNotInitialized = 1;
  if (handle == nullptr) return kNotInitialized;
  *version = 1 * 100000 + 2 * 100 + 3;
  return 0;
}

}  // namespace temper::emulator
