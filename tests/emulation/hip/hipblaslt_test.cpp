// hipBLASLt's stand-in, under `emulate` with the devices that CMakeLists.txt lists.

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "backend/gpu/hip/hip.h"
#include "backend/gpu/module/blaslt.h"
#include "support/support.h"

namespace temper::gpu::hip {
namespace {

constexpr int kWithoutMatrixUnit = 0;
constexpr int kInstinct = 3;

std::vector<std::string> hipblaslt_files(int index = kInstinct) {
  std::vector<std::string> files;
  for (const Contender& each : open_libraries(*open(index)).contenders) files.push_back(each.file);
  return files;
}

TEST(HipBlasLt, IsFoundBesideTheRuntimeUnlessItIsOffOrTheChipHasNoMatrixUnit) {
  EXPECT_THAT(hipblaslt_files(), ::testing::IsEmpty());  // `emulate` has turned it off
  const ScopedEnvironment unnamed("TEMPER_HIPBLASLT", std::nullopt);
  const Path folder = Path(find_installation().runtime.name()).parent_path();
  EXPECT_THAT(hipblaslt_files(), ElementsAre(folder / "libhipblaslt.so.1"));
  EXPECT_THAT(hipblaslt_files(kWithoutMatrixUnit), ::testing::IsEmpty());
}

TEST(HipBlasLt, IsFoundAmongPipsPackagesAndNotMissedWhereItIsAbsent) {
  const Path real = Path(find_installation().runtime.name()).parent_path();
  const TemporaryFolder prefix;
  const Path packages = prefix.path() / "lib/python3.12/site-packages";
  make_folders(packages / "_rocm_sdk_core/lib");
  for (const char* file : {"libamdhip64.so.7", "libhiprtc.so.7"})
    fs::create_symlink(real / file, packages / "_rocm_sdk_core/lib" / file);
  const ScopedEnvironment rocm("TEMPER_ROCM", prefix.path()), unnamed("TEMPER_HIPBLASLT", std::nullopt);
  const Libraries absent = open_libraries(*open(kInstinct));
  EXPECT_TRUE(absent.contenders.empty() && absent.missing.empty());

  make_folders(packages / "_rocm_sdk_libraries_gfx94X_dcgpu/lib");
  write_file(packages / "_rocm_sdk_libraries_gfx94X_dcgpu/lib/libhipblaslt.so.1", "");
  EXPECT_THAT(hipblaslt_files(), ElementsAre(HasSubstr("_rocm_sdk_libraries_gfx94X_dcgpu")));
}

TEST(HipBlasLt, AgreesWithTheCpuOnEveryProductOfTheTable) {
  const ScopedEnvironment named("TEMPER_HIPBLASLT", "libhipblaslt.so.1");
  const auto device = open_device({.device = "rocm:3", .self_check = false});
  ASSERT_THAT(device->details(), HasSubstr("hipBLASLt 1.2.3"));
  const auto cpu = open_cpu();
  int products = 0;
  for (const OpCase& each : op_cases()) {
    CaseTensors tensors(*device, *cpu, 0);
    if (!each.name.starts_with("matmul/") || !blaslt::suits(each.make(tensors))) continue;
    EXPECT_EQ(check_case(each, *device, *cpu), std::nullopt) << each.name;
    ++products;
  }
  EXPECT_GT(products, 10);
}

TEST(HipBlasLt, ANamedFileThatIsMissingIsAWarning) {
  const ScopedEnvironment named("TEMPER_HIPBLASLT", "/absent/libhipblaslt.so");
  testing::internal::CaptureStderr();
  EXPECT_FALSE(open_device({.device = "rocm:3"})->has_matmul_library());
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("warning: /absent/libhipblaslt.so cannot be used"));
}

}  // namespace
}  // namespace temper::gpu::hip
