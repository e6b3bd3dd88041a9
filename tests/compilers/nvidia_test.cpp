#include "backend/gpu/cuda/cuda.h"
#include "base/integers.h"
#include "compilers/checks.h"

namespace temper {
namespace {

struct NvidiaChip {
  int capability;
  int group_kib;  // the most for one thread block, from the CUDA Programming Guide
  Coverage coverage = Coverage::kEachEntry;
};

void PrintTo(const NvidiaChip& chip, std::ostream* out) { *out << "sm_" << chip.capability; }

class Nvrtc : public testing::TestWithParam<NvidiaChip> {
 protected:
  void SetUp() override {
    require_compiler([&] { compiler_ = gpu::cuda::open_compiler(GetParam().capability, 13); });
  }

  gpu::Compiler compiler_;
};

// Each kernel's text asserts that its group memory fits the chip.
TEST_P(Nvrtc, CompilesEveryKernel) {
  const gpu::Chip chip{.target = testing::PrintToString(GetParam()),
                       .family = gpu::Family::kNvidia,
                       .group_memory = GetParam().group_kib * kKiB,
                       .compute_units = 40,
                       .matrix_unit = GetParam().capability >= 80,
                       .warpgroups = GetParam().capability == 90,
                       .fp8_tiles = GetParam().capability >= 89};
  for (const CompiledKernel& kernel :
       compile_table(compiler_, chip, gpu::cuda::prelude(), GetParam().coverage))
    EXPECT_TRUE(kernel.binary.starts_with("\177ELF")) << kernel.name;
}

// The others get the same text as sm_86 or sm_90, but for the size of group memory.
INSTANTIATE_TEST_SUITE_P(, Nvrtc,
                         testing::ValuesIn(std::vector<NvidiaChip>{{75, 64, Coverage::kTiled},
                                                                   {80, 163},
                                                                   {86, 99, Coverage::kTiled},
                                                                   {89, 99},
                                                                   {90, 227, Coverage::kAll},
                                                                   {100, 227},
                                                                   {120, 99}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace temper
