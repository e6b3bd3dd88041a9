// Runs under `emulate`, with the devices that CMakeLists.txt lists.

#include <unistd.h>

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/hip/hip.h"
#include "backend/gpu/hip/system.h"
#include "base/error.h"
#include "base/integers.h"
#include "support/open_gpu.h"
#include "support/support.h"
#include "system/machine.h"

namespace temper::gpu::hip {
namespace {

enum Index { kIntegrated, kGfx1100, kGfx1201, kGfx942, kUnknown, kCount };

const OpCase& matmul_case() {
  for (const OpCase& op_case : op_cases()) {
    if (op_case.name.starts_with("matmul/nt_70x33")) return op_case;
  }
  fail("the op table has no such case");
}

std::optional<std::string> check_matmul(std::unique_ptr<Driver> driver) {
  return check_case(matmul_case(), *open_gpu(std::move(driver)), *open_cpu());
}

TEST(Rocm, ChoosesTheDiscreteGpuAfterAnIntegratedOne) {
  const Survey found = survey();
  EXPECT_EQ(found.problem, "");
  ASSERT_EQ(found.devices.size(), kCount);
  EXPECT_TRUE(found.devices[kIntegrated].integrated);
  for (const char* device : {"auto", "rocm"}) {
    const DeviceInfo chosen = choose_device({{"rocm", found}}, device).device;
    EXPECT_EQ(chosen.id, "rocm:1");
    EXPECT_EQ(chosen.name, "Emulated AMD GPU (gfx1100)");
  }
}

TEST(Rocm, IntegratedGpuHasNoMoreMemoryThanTheHost) {
  const auto driver = open(kIntegrated);
  EXPECT_EQ(driver->info().memory_bytes, cpu::machine_memory().total);
  EXPECT_LT(driver->available_bytes(), cpu::machine_memory().total);
  EXPECT_LT(driver->free_bytes(), cpu::usable_memory().total);
  EXPECT_EQ(open(kGfx1100)->available_bytes(), 4 * kGiB);
}

TEST(Rocm, ReadsTheChipFromTheDevice) {
  const Chip chip = open(kGfx942)->chip();
  EXPECT_EQ(chip.target, "gfx942");
  EXPECT_EQ(chip.wave, 64);
  EXPECT_EQ(chip.group_memory, 64 * kKiB);
  EXPECT_EQ(chip.compute_units, 4);
  EXPECT_TRUE(chip.matrix_unit);
  EXPECT_THAT(error_of([] { open(kCount); }), HasSubstr("there is no rocm:5"));
}

TEST(Rocm, UnknownChipsGetPlainTilesAtTheirOwnWidth) {
  EXPECT_FALSE(chip_of("gfx1250", 32).matrix_unit);
  EXPECT_FALSE(chip_of("gfx1100", 64).matrix_unit);
  EXPECT_EQ(check_matmul(open(kUnknown)), std::nullopt);
}

TEST(Rocm, TwoDevicesTakeTurns) {
  const auto first = open_gpu(open(kGfx1100));
  const auto second = open_gpu(open(kGfx942));
  for (Backend* backend : {first.get(), second.get(), first.get()})
    EXPECT_EQ(check_case(matmul_case(), *backend, *open_cpu()), std::nullopt);
}

TEST(Rocm, RefusesWhatTheDeviceCannotHold) {
  const auto driver = open(kGfx942);
  EXPECT_THAT(error_of([&] { driver->allocate(5 * kGiB); }), HasSubstr("rocm:3 is out of memory"));
  for (const Grid grid : {Grid{1 << 24, 1, 1}, Grid{1, 1 << 16, 1}, Grid{1, 1, 1 << 16}}) {
    EXPECT_THAT(error_of([&] { driver->launch(nullptr, {.grid = grid, .threads = 256}); }),
                HasSubstr("at most 16777215 x 65535 x 65535 groups"));
  }
}

TEST(Rocm, ReplaysFromVersion7ExceptIn72) {
  for (const auto& [version, replays] : {std::pair{"6.4", false},
                                         {"7.0", true},
                                         {"7.1", true},
                                         {"7.2", false},
                                         {"7.13", true},
                                         {"8.2", true}}) {
    const ScopedEnvironment rocm("TEMPER_EMULATED_ROCM", version);
    EXPECT_EQ(open(kGfx1100)->can_record(), replays) << version;
  }
}

TEST(Rocm, WarnsOfTheOverrideVariable) {
  const ScopedEnvironment version("HSA_OVERRIDE_GFX_VERSION", "11.0.0");
  testing::internal::CaptureStderr();
  open(kGfx1100);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("warning: HSA_OVERRIDE_GFX_VERSION=11.0.0"), HasSubstr("unset it")));
}

// A real driver, with one piece of its tiles' text replaced.
class PlantedFault final : public Driver {
 public:
  PlantedFault(int index, std::string_view right, std::string_view wrong)
      : driver_(open(index)), tiles_(hip::prelude().tiles) {
    tiles_.replace(tiles_.find(right), right.size(), wrong);
  }

  Prelude prelude() const override { return {hip::prelude().language, tiles_}; }

  const DeviceInfo& info() const override { return driver_->info(); }
  const Chip& chip() const override { return driver_->chip(); }
  std::string compiler() const override { return driver_->compiler(); }
  int64_t available_bytes() const override { return driver_->available_bytes(); }
  std::shared_ptr<void> allocate(int64_t bytes) override { return driver_->allocate(bytes); }
  void write(BufferView to, const void* from, int64_t bytes) override { driver_->write(to, from, bytes); }
  void read(BufferView from, void* to, int64_t bytes) override { driver_->read(from, to, bytes); }
  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override { return driver_->build(texts); }
  void launch(void* kernel, const Launch& launch) override { driver_->launch(kernel, launch); }
  void wait() override { driver_->wait(); }

 private:
  std::unique_ptr<Driver> driver_;
  std::string tiles_;
};

TEST(PlantedFaults, Gfx11ResultLayoutOnGfx12GivesWrongNumbers) {
  EXPECT_EQ(check_matmul(open(kGfx1201)), std::nullopt);
  EXPECT_NE(check_matmul(std::make_unique<PlantedFault>(
                kGfx1201, "column_of_b(int lane) { return lane % 16; }",
                "column_of_b(int lane) { return lane % 2 * 8 + lane % 16 / 2; }")),
            std::nullopt);
}

TEST(PlantedFaults, Gfx11InstructionDoesNotCompileForGfx12) {
  EXPECT_THAT([] { check_matmul(std::make_unique<PlantedFault>(kGfx1201, "_w32_gfx12(", "_w32(")); },
              testing::ThrowsMessage<Error>(HasSubstr("undeclared identifier '__builtin_amdgcn_wmma")));
}

TEST(PlantedFaults, ThirtyTwoLanesAssumedOnCdnaGiveWrongNumbers) {
  EXPECT_NE(check_matmul(std::make_unique<PlantedFault>(kGfx942, "lane / 16 * kLaneColumns",
                                                        "lane % 32 / 16 * kLaneColumns")),
            std::nullopt);
}

// A fault leaves the device unusable, so this has a process to itself.
TEST(PlantedFaults, Gfx11UpperLanesMustRepeatTheLowerOnes) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    error_of([] {
      check_matmul(
          std::make_unique<PlantedFault>(kGfx1100, "lane % 16 * stride", "(lane % 16 ^ lane / 16) * stride"));
    });
    _exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "lane 16 does not repeat");
}

// Links to the stand-in libraries, laid out as an installation would be.
class Installations : public testing::Test {
 protected:
  void install(const std::string& below, const std::string& suffix) const {
    make_folders(prefix.path() / below);
    for (const std::string library : {"libamdhip64", "libhiprtc"})
      std::filesystem::create_symlink(stand_ins / (library + ".so.7"),
                                      prefix.path() / below / (library + suffix));
  }

  Path stand_ins = Path(find_installation().runtime.name()).parent_path();
  TemporaryFolder prefix;
};

TEST_F(Installations, BothLibrariesComeFromOneFolder) {
  const ScopedEnvironment variable("ROCM_PATH", prefix.path());
  // Each is preferred to those before it.
  for (const auto& [below, suffix] : std::vector<std::pair<std::string, std::string>>{
           {"lib/python3.12/site-packages/torch/lib", ".so"},
           {"lib/python3.12/site-packages/_rocm_sdk_core/lib", ".so.8"},
           {"core-7.14/lib", ".so.7"},
           {"lib", ".so.6"},
           {"lib", ".so.7"},
           {"lib", ".so.8"},
           {"lib", ".so.10"}}) {
    install(below, suffix);
    const Installation found = find_installation();
    EXPECT_EQ(found.runtime.name(), prefix.path() / below / ("libamdhip64" + suffix));
    EXPECT_EQ(found.compiler.name(), prefix.path() / below / ("libhiprtc" + suffix));
    EXPECT_EQ(found.version, "7.0.51831");
  }
}

TEST_F(Installations, SaysWhatIsMissingFromTheChosenOne) {
  const ScopedEnvironment variable("TEMPER_ROCM", prefix.path());
  EXPECT_THAT(survey().problem, HasSubstr("has no lib/libamdhip64.so"));
  install("lib", ".so.6");
  std::filesystem::remove(prefix.path() / "lib/libhiprtc.so.6");
  EXPECT_THAT(survey().problem, HasSubstr("libhiprtc.so.6 is missing: install hipRTC"));
  prefix.write("lib/libhiprtc.so.6", "not a library");
  EXPECT_THAT(survey().problem, AllOf(HasSubstr("cannot load"), HasSubstr("libhiprtc.so.6")));
}

TEST(Rocm, SensorsFindEachGpuByItsPciAddress) {
  const TemporaryFolder root;
  const auto write = [&](int bus, const std::string& name, int64_t value) {
    const std::string file = fmt::format("sys/bus/pci/devices/ffff:{:02x}:00.0/{}", bus, name);
    make_folders((root.path() / file).parent_path());
    root.write(file, fmt::format("{}\n", value));
  };
  for (const int bus : {kIntegrated, kGfx1100, kGfx942}) {
    write(bus, "mem_info_vram_used", bus * kMiB);
    write(bus, "mem_info_vram_total", 8 * kMiB);
    write(bus, "mem_info_gtt_used", 5 * kGiB);
    write(bus, "mem_info_gtt_total", 16 * kGiB);
    write(bus, "gpu_busy_percent", 90 + bus);
    write(bus, "hwmon/hwmon4/temp2_input", 71000);
    write(bus, "hwmon/hwmon4/power1_input", 550000000);
  }
  write(kGfx1100, "hwmon/hwmon4/temp1_input", 54500);
  write(kGfx1100, "hwmon/hwmon4/power1_average", 212000000);
  const auto expect = [&](int index, const Reading& wanted) {
    const auto fields = [](const Reading& r) {
      return std::tuple(r.memory_used_bytes, r.memory_total_bytes, r.load_percent, r.temperature_celsius,
                        r.power_watts);
    };
    EXPECT_EQ(fields(open_sensor(index, root.path())()), fields(wanted)) << index;
  };
  expect(kIntegrated, {5 * kGiB, 16 * kGiB, 90, 71, 550});
  expect(kGfx1100, {kMiB, 8 * kMiB, 91, 54.5, 212});
  expect(kGfx942, {3 * kMiB, 8 * kMiB, 93, 71, 550});
  expect(kGfx1201, {});
}

TEST(System, SaysWhyThereIsNoDevice) {
  const TemporaryFolder root;
  EXPECT_FALSE(has_amd_gpu(root.path()));
  EXPECT_THAT(why_no_device(root.path()), HasSubstr("--device /dev/kfd"));

  // A link to nothing, since root may open any file.
  make_folders(root.path() / "dev/dri");
  std::filesystem::create_symlink("opened", root.path() / "dev/kfd");
  EXPECT_TRUE(has_amd_gpu(root.path()));
  EXPECT_THAT(why_no_device(root.path()), AllOf(HasSubstr("no access to"), HasSubstr("usermod -aG render")));
  root.write("dev/opened", "");
  EXPECT_THAT(why_no_device(root.path()), HasSubstr("no /dev/dri/renderD"));

  root.write("dev/dri/renderD128", "");
  const ScopedEnvironment hidden("ROCR_VISIBLE_DEVICES", "");
  EXPECT_THAT(why_no_device(root.path()), HasSubstr("ROCR_VISIBLE_DEVICES=: try without it"));
}

TEST(System, ReadsTheMemorySetAsideForAGpu) {
  const TemporaryFolder root;
  make_folders(root.path() / "sys/bus/pci/devices/0000:c5:00.0");
  root.write("sys/bus/pci/devices/0000:c5:00.0/mem_info_vram_total", "103079215104\n");
  EXPECT_EQ(dedicated_bytes("0000:c5:00.0", root.path()), 96 * kGiB);
  EXPECT_EQ(dedicated_bytes("0000:03:00.0", root.path()), 0);
}

}  // namespace
}  // namespace temper::gpu::hip
