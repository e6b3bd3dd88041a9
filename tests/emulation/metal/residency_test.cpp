#include <array>

#include "backend/devices/devices.h"
#include "backend/gpu/metal/api.h"
#include "backend/gpu/metal/metal.h"
#include "backend/gpu/metal/residency.h"
#include "base/integers.h"
#include "emulation/metal/objects.h"
#include "support/support.h"

// The driver's residency sets. It runs under `emulate apple`.
namespace temper::gpu::metal {
namespace {

using emulator::objc::statistics;

// The working set is 100 MiB, of which half may be wired.
class ResidencySets : public ::testing::Test {
 protected:
  void SetUp() override {
    statistics() = {};
    ::testing::internal::CaptureStderr();
  }

  void TearDown() override {
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), messages);
    EXPECT_EQ(emulator::objc::live_objects(), 0U);
  }

  static int64_t wired_bytes() {
    int64_t bytes = 0;
    for (const auto* set : statistics().residency_sets) bytes += static_cast<int64_t>(set->wired_bytes());
    return bytes;
  }

  static int64_t wired_of_ten_mib() {
    const auto driver = open(0);
    const std::array buffers{driver->allocate(6 * kMiB), driver->allocate(4 * kMiB)};
    driver->keep_resident();
    return wired_bytes();
  }

  ScopedEnvironment memory{"TEMPER_EMULATED_MEMORY", std::to_string(100 * kMiB)};
  ScopedEnvironment by_default{"TEMPER_METAL_RESIDENCY", std::nullopt};
  ::testing::Matcher<std::string> messages = ::testing::Not(HasSubstr("warning"));
};

TEST_F(ResidencySets, WeightsAndWorkspaceAreWiredOnceAndThenLeftAlone) {
  const auto backend = open_device({.device = "metal", .threads = 1});
  const Tensor weight = backend->allocate(DType::kF32, 1024, 256);
  const auto step = [&] { backend->run(ops::Copy{weight, backend->scratch(DType::kF32, 1024, 256)}); };
  EXPECT_EQ(wired_bytes(), 0);
  backend->prepare(step);
  EXPECT_EQ(wired_bytes(), 2 * kMiB);
  EXPECT_EQ(statistics().residency_commits, 1);  // none for the self-check's buffers

  for (int i = 0; i < 3; ++i) {
    backend->prepare(step);
    step();
  }
  backend->wait();
  EXPECT_EQ(statistics().residency_commits, 1);
  backend->release_workspace();
  EXPECT_EQ(wired_bytes(), kMiB);
  EXPECT_EQ(backend->available_bytes(), 99 * kMiB);
}

TEST_F(ResidencySets, AreSmallAndLeaveTheSystemRoom) {
  const auto driver = open(0);
  std::vector<std::shared_ptr<void>> buffers(100);
  for (auto& buffer : buffers) buffer = driver->allocate(kMiB);
  driver->keep_resident();
  EXPECT_EQ(wired_bytes(), 50 * kMiB);
  EXPECT_EQ(statistics().residency_sets.size(), 10U);

  // Others take the place of those that go.
  buffers.erase(buffers.begin(), buffers.begin() + 20);
  EXPECT_EQ(wired_bytes(), 30 * kMiB);
  driver->keep_resident();
  EXPECT_EQ(wired_bytes(), 50 * kMiB);
  EXPECT_EQ(statistics().residency_sets.size(), 10U);
}

TEST_F(ResidencySets, TakeNoMoreThanOtherProgramsLeaveFree) {
  const Pool pool;
  const std::vector<Owned> devices = all_devices();
  Id device = devices.at(0).get();
  const Owned queue(MTLDevice::kNewQueue(device));
  const Owned first(MTLDevice::kNewBuffer(device, 2 * kMiB, kResourceStorageModeShared));
  const Owned second(MTLDevice::kNewBuffer(device, 2 * kMiB, kResourceStorageModeShared));
  Residency residency(device, queue.get(), 100 * kMiB, /*free_bytes=*/3 * kMiB);
  const std::array tracked{residency.track(first.get(), 2 * kMiB), residency.track(second.get(), 2 * kMiB)};
  residency.wire();
  EXPECT_EQ(wired_bytes(), 2 * kMiB);
}

TEST_F(ResidencySets, AVariableTurnsThemOff) {
  EXPECT_EQ(wired_of_ten_mib(), 10 * kMiB);
  const ScopedEnvironment off("TEMPER_METAL_RESIDENCY", "off");
  EXPECT_EQ(wired_of_ten_mib(), 0);
}

TEST_F(ResidencySets, Macos14HasNoneAndIsToldToUpdate) {
  const ScopedEnvironment macos("TEMPER_EMULATED_MACOS", "14");
  EXPECT_EQ(wired_of_ten_mib(), 0);
  messages = AllOf(HasSubstr("warning: macOS 14"), HasSubstr("update to macOS 15"));
}

TEST_F(ResidencySets, AVirtualMachineHasNone) {
  const ScopedEnvironment mac("TEMPER_EMULATED_MAC", "virtual");
  EXPECT_EQ(wired_of_ten_mib(), 0);
  messages = ::testing::Not(HasSubstr("resident"));
}

TEST_F(ResidencySets, OneThatMetalRefusesCostsOnlySpeed) {
  const ScopedEnvironment one("TEMPER_EMULATED_MAX_RESIDENCY_SETS", "1");
  EXPECT_EQ(wired_of_ten_mib(), 6 * kMiB);
  messages = HasSubstr("too many residency sets");
}

}  // namespace
}  // namespace temper::gpu::metal
