#include <fmt/ranges.h>

#include <algorithm>

#include "backend/gpu/hip/hip.h"
#include "backend/gpu/hip/system.h"
#include "base/error.h"
#include "base/integers.h"
#include "compilers/checks.h"

namespace temper {
namespace {

using enum Coverage;

struct AmdChip {
  std::string target_id;  // as the runtime reports it
  int wave;
  std::string instruction;  // empty where there is no matrix unit
  Coverage coverage;
  int group_kib = 64;

  gpu::Chip chip() const {
    gpu::Chip chip = gpu::hip::chip_of(target_id, wave);
    chip.group_memory = group_kib * kKiB;
    chip.compute_units = 40;
    return chip;
  }
};

void PrintTo(const AmdChip& amd, std::ostream* out) { *out << amd.chip().target; }

// The value that follows ".key:" in a kernel's metadata.
std::string field(const std::string& listing, const std::string& key) {
  const size_t at = listing.find("." + key + ":");
  if (at == std::string::npos) return "absent";
  const size_t start = listing.find_first_not_of(' ', at + key.size() + 2);
  return listing.substr(start, listing.find('\n', start) - start);
}

// Each kernel's metadata and instructions, as text.
using Listings = std::function<std::vector<std::string>(const std::vector<CompiledKernel>&)>;

void check_every_kernel(const AmdChip& amd, const gpu::Compiler& compiler, const Listings& listings_of) {
  int matrix_kernels = 0;
  const std::vector<CompiledKernel> kernels =
      compile_table(compiler, amd.chip(), gpu::hip::prelude(), amd.coverage);
  const std::vector<std::string> listings = listings_of(kernels);
  for (size_t i = 0; i < kernels.size(); ++i) {
    const CompiledKernel& kernel = kernels[i];
    SCOPED_TRACE(kernel.name + (kernel.has_matrix_tiles ? ", matrix tiles" : ""));
    const std::string& listing = listings.at(i);
    const auto has = [&](const std::string& text) { return listing.find(text) != std::string::npos; };
    EXPECT_EQ(field(listing, "private_segment_fixed_size"), "0") << "bytes of scratch memory";
    EXPECT_EQ(field(listing, "wavefront_size"), std::to_string(amd.wave));
    EXPECT_TRUE(has("s_endpgm"));
    if (kernel.has_matrix_tiles) {
      ++matrix_kernels;
      const std::string instruction =
          kernel.name.starts_with("temper_fp8_matmul") ? "_fp8_fp8" : amd.instruction;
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
    require_compiler([] {
      gpu::hip::open_compiler(gpu::hip::chip_of("gfx942", 64));
      llvm("objdump --version");
    });
  }

  // The system's LLVM must not pick up conda's libraries.
  static std::string llvm(const std::string& command) {
    return output_of("LD_LIBRARY_PATH= /usr/lib/llvm-19/bin/llvm-" + command);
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
  // One run of each tool reads all the files, and names each before its part of the output.
  const auto disassemble = [](const std::vector<CompiledKernel>& kernels) {
    const TemporaryFolder folder;
    std::vector<std::string> files, listings(kernels.size());
    for (size_t i = 0; i < kernels.size(); ++i)
      files.push_back(folder.write(fmt::format("{}.hsaco", i), kernels[i].binary));
    for (const char* tool : {"readelf --notes", "objdump -d"}) {
      const std::string output = llvm(fmt::format("{} '{}'", tool, fmt::join(files, "' '")));
      for (size_t i = 0, start = output.find(files.at(0)); i < files.size(); ++i) {
        const size_t end = i + 1 < files.size() ? output.find(files[i + 1], start) : output.size();
        listings[i] += output.substr(start, end - start);
        start = end;
      }
    }
    return listings;
  };
  check_every_kernel(GetParam(), gpu::hip::open_compiler(GetParam().chip()), disassemble);
}

// gfx90a has the registers and the code of gfx942, and gfx1151 those of gfx1100.
INSTANTIATE_TEST_SUITE_P(
    , HiprtcChip,
    testing::Values(AmdChip{"gfx908:sramecc+:xnack-", 64, "v_mfma_f32_16x16x8bf16", kTiled},
                    AmdChip{"gfx90a:sramecc+:xnack-", 64, "v_mfma_f32_16x16x16bf16_1k", kEachEntry},
                    AmdChip{"gfx942:sramecc+:xnack+", 64, "v_mfma_f32_16x16x16_bf16", kAll},
                    AmdChip{"gfx1030", 32, "", kTiled},
                    AmdChip{"gfx1100", 32, "v_wmma_f32_16x16x16_bf16", kAll},
                    AmdChip{"gfx1151", 32, "v_wmma_f32_16x16x16_bf16", kEachEntry},
                    AmdChip{"gfx1201", 32, "v_wmma_f32_16x16x16_bf16", kTiled}),
    testing::PrintToStringParamName());

// For chips newer than the hipRTC that can be installed. Its "binary" is assembly text.
gpu::Compiler clang_compiler(const gpu::Chip& chip) {
  std::string name = "clang " + output_of("clang-22 -dumpversion");
  name.pop_back();  // the newline
  const std::vector<std::string> options = gpu::hip::compiler_options(chip);
  return {
      name, options, [options](const std::string& source) {
        const TemporaryFolder folder;
        return output_of(fmt::format("clang-22 -x hip --cuda-device-only -nogpuinc -nogpulib {} -S -o - '{}'",
                                     fmt::join(options, " "), folder.write("kernel.hip", source).string()));
      }};
}

class Clang : public testing::TestWithParam<AmdChip> {
 protected:
  void SetUp() override {
    require_compiler([&] { compiler_ = clang_compiler(GetParam().chip()); });
  }

  gpu::Compiler compiler_;
};

TEST_P(Clang, CompilesEveryKernelWithoutScratch) {
  check_every_kernel(GetParam(), compiler_, [](const std::vector<CompiledKernel>& kernels) {
    std::vector<std::string> assembly(kernels.size());
    std::ranges::transform(kernels, assembly.begin(), &CompiledKernel::binary);
    return assembly;
  });
}

INSTANTIATE_TEST_SUITE_P(, Clang,
                         testing::Values(AmdChip{"gfx950:sramecc+:xnack-", 64, "v_mfma_f32_16x16x16_bf16",
                                                 kTiled, 160}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace temper
