#include "backend/gpu/hip/hip.h"
#include "backend/gpu/hip/system.h"
#include "compilers/targets.h"

namespace temper {
namespace {

using enum Coverage;

struct AmdChip {
  std::string target_id;    // as the runtime reports it
  std::string instruction;  // empty where there is no matrix unit
  Coverage coverage;
};

void PrintTo(const AmdChip& amd, std::ostream* out) {
  *out << amd.target_id.substr(0, amd.target_id.find(':'));
}

void check_every_kernel(const AmdChip& amd, const Target& target) {
  int matrix_kernels = 0;
  const std::vector<CompiledKernel> kernels =
      compile_table(target.compiler, target.chip, target.prelude, amd.coverage);
  const std::vector<Listing> listings = target.listings_of(kernels);
  for (size_t i = 0; i < kernels.size(); ++i) {
    const CompiledKernel& kernel = kernels[i];
    SCOPED_TRACE(kernel.name + (kernel.has_matrix_tiles ? ", matrix tiles" : ""));
    const Listing& listing = listings.at(i);
    const auto has = [&](const std::string& text) { return listing.text.find(text) != std::string::npos; };
    EXPECT_EQ(listing.field("private_segment_fixed_size"), 0) << "bytes of scratch memory";
    EXPECT_EQ(listing.field("wavefront_size"), target.chip.wave);
    EXPECT_TRUE(has("s_endpgm"));
    if (kernel.has_matrix_tiles) {
      ++matrix_kernels;
      const bool is_deep =
          target.chip.target == "gfx950" && kernel.name.find("TILE_DEPTH 32") != std::string::npos;
      const std::string instruction = kernel.name.starts_with("temper_fp8_matmul") ? "_fp8_fp8"
                                      : is_deep ? "v_mfma_f32_16x16x32_bf16"
                                                : amd.instruction;
      EXPECT_TRUE(has(instruction + " ")) << "lacks " << instruction;
    } else {
      EXPECT_FALSE(has("v_mfma") || has("v_wmma"));
    }
  }
  EXPECT_EQ(matrix_kernels > 0, !amd.instruction.empty());
}

class Hiprtc : public testing::Test {
 protected:
  void SetUp() override {
    require_compiler([] { hiprtc_target("gfx942"); });
  }

  static gpu::Compiled compile_one(const char* target, const std::string& source) {
    const std::vector<gpu::KernelText> texts{{"entry", source, 64}};
    return gpu::compile_all(gpu::hip::open_compiler(gpu::hip::chip_of(target, 64)), texts).at(0);
  }
};

TEST_F(Hiprtc, CrashOnAnUnknownChipIsReportedAsACrash) {
  EXPECT_THAT(compile_one("gfx950", "extern \"C\" __global__ void entry() {}").diagnostics,
              AllOf(HasSubstr("hipRTC 6.3."), HasSubstr("itself crashed"),
                    HasSubstr("gfx950, so install a newer ROCm")));
}

TEST_F(Hiprtc, MistakeComesWithTheCompilersLog) {
  EXPECT_THAT(compile_one("gfx942", "extern \"C\" __global__ void entry() { misspelt(); }").diagnostics,
              HasSubstr("undeclared identifier 'misspelt'"));
}

// The survey looks up every function that the driver calls, here in AMD's own runtime.
TEST_F(Hiprtc, RealRuntimeListsDevicesOrSaysWhyNot) {
  const gpu::Survey survey = gpu::hip::survey();
  EXPECT_EQ(survey.problem, survey.devices.empty() ? gpu::hip::why_no_device() : "");
}

class HiprtcChip : public Hiprtc, public testing::WithParamInterface<AmdChip> {};

TEST_P(HiprtcChip, CompilesEveryKernelWithoutScratch) {
  check_every_kernel(GetParam(), hiprtc_target(GetParam().target_id));
}

// gfx90a has the registers and the code of gfx942, and gfx1151 those of gfx1100.
INSTANTIATE_TEST_SUITE_P(
    , HiprtcChip,
    testing::Values(AmdChip{"gfx908:sramecc+:xnack-", "v_mfma_f32_16x16x8bf16", kTiled},
                    AmdChip{"gfx90a:sramecc+:xnack-", "v_mfma_f32_16x16x16bf16_1k", kEachEntry},
                    AmdChip{"gfx942:sramecc+:xnack+", "v_mfma_f32_16x16x16_bf16", kAll},
                    AmdChip{"gfx1030", "", kTiled}, AmdChip{"gfx1100", "v_wmma_f32_16x16x16_bf16", kAll},
                    AmdChip{"gfx1151", "v_wmma_f32_16x16x16_bf16", kEachEntry},
                    AmdChip{"gfx1201", "v_wmma_f32_16x16x16_bf16", kTiled}),
    testing::PrintToStringParamName());

class Clang : public testing::TestWithParam<AmdChip> {
 protected:
  void SetUp() override {
    require_compiler([] { clang_target("gfx942"); });
  }
};

TEST_P(Clang, CompilesEveryKernelWithoutScratch) {
  check_every_kernel(GetParam(), clang_target(GetParam().target_id));
}

// gfx950 is newer than the hipRTC that can be installed, and has gfx942's shapes. The budgets build the
// others' main variants.
INSTANTIATE_TEST_SUITE_P(, Clang,
                         testing::Values(AmdChip{"gfx950:sramecc+:xnack-", "v_mfma_f32_16x16x16_bf16",
                                                 kEachEntry},
                                         AmdChip{"gfx942", "v_mfma_f32_16x16x16_bf16", kEachEntry},
                                         AmdChip{"gfx1100", "v_wmma_f32_16x16x16_bf16", kEachEntry},
                                         AmdChip{"gfx1201", "v_wmma_f32_16x16x16_bf16", kEachEntry}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace temper
