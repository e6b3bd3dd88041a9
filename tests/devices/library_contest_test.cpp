#include "backend/devices/library_contest.h"

#include <cstdlib>

#include "base/error.h"
#include "base/integers.h"
#include "base/scope_exit.h"
#include "support/support.h"

namespace temper {
namespace {

// A GPU that computes nothing, and whose clock advances by a second for each launch.
class ClockDriver final : public gpu::Driver {
 public:
  ClockDriver(double& clock, std::string name) : clock_(clock), info_{.name = std::move(name)} {}

  const DeviceInfo& info() const override { return info_; }
  const gpu::Chip& chip() const override { return chip_; }
  gpu::Prelude prelude() const override { return {}; }
  std::string compiler() const override { return "none"; }
  int64_t available_bytes() const override { return kGiB; }
  std::shared_ptr<void> allocate(int64_t bytes) override { return {std::malloc(bytes), std::free}; }
  void write(gpu::BufferView /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  void read(gpu::BufferView /*from*/, void* /*to*/, int64_t /*bytes*/) override {}
  void launch(void* /*kernel*/, const gpu::Launch& launch) override { clock_ += launch.buffers.size() > 2; }
  void wait() override {}

  std::vector<gpu::BuiltKernel> build(std::span<const gpu::KernelText> texts) override {
    return std::vector<gpu::BuiltKernel>(texts.size(), {std::make_shared<int>(), ""});
  }

  Timing time(const std::function<void()>& work) override {
    const double start = clock_;
    work();
    return [seconds = clock_ - start] { return seconds; };
  }

 private:
  double& clock_;
  DeviceInfo info_;
  gpu::Chip chip_{"gfx942", gpu::Family::kCdna, 64, 64 * kKiB, 2, true};
};

class ClockLibrary final : public gpu::Library {
 public:
  explicit ClockLibrary(std::function<void()> multiply) : multiply_(std::move(multiply)) {}

  std::string name() const override { return "Clock"; }
  bool takes(const ops::Op& /*op*/) const override { return true; }
  int64_t workspace_bytes(const ops::Op& /*op*/) const override { return kKiB; }
  void dry_run(const ops::Op& /*op*/) override {}
  std::vector<Failure> prepare() override { return {}; }
  void run(const ops::Op& /*op*/, gpu::BufferView /*workspace*/) override { multiply_(); }

 private:
  std::function<void()> multiply_;
};

class LibraryContest : public ::testing::Test {
 protected:
  // One run of the program, with a library whose products take `seconds` and then call `more`.
  bool is_used(double seconds, const std::function<void()>& more = [] {}) {
    const auto device = gpu::share(std::make_unique<ClockDriver>(clock, gpu_name));
    const auto open = [&] {
      ++opened;
      return std::make_shared<ClockLibrary>([&] { clock += seconds, more(); });
    };
    clock = opened = 0;
    ::testing::internal::CaptureStderr();
    const ScopeExit done([&] { said = ::testing::internal::GetCapturedStderr(); });
    const bool used = open_if_faster(device, {file, "TEMPER_TEST_LIBRARY", open}) != nullptr;
    EXPECT_EQ(device->held_bytes + device->peak_bytes, 0);
    return used;
  }

  TemporaryFolder folder;
  ScopedEnvironment cache{"TEMPER_CACHE", folder.path()};
  ScopedEnvironment tuning{"TEMPER_TUNE", "1"};
  std::string file = folder.write("library.so", "1");
  std::string gpu_name = "A";
  double clock = 0;
  int opened = 0;
  std::string said;
};

TEST_F(LibraryContest, AFasterLibraryIsTimedOnceAndUsed) {
  EXPECT_TRUE(is_used(0.5));
  EXPECT_THAT(said, HasSubstr("2.00 times"));
  EXPECT_EQ(opened, 1);
  EXPECT_TRUE(is_used(9));
  EXPECT_EQ(clock, 0);
  EXPECT_EQ(said, "");
}

TEST_F(LibraryContest, ALoserIsNotLoadedAgainUntilItOrTheGpuChanges) {
  EXPECT_FALSE(is_used(0.98));
  EXPECT_FALSE(is_used(0.5));
  EXPECT_EQ(opened, 0);
  folder.write("library.so", "newer");
  EXPECT_TRUE(is_used(0.5));
  gpu_name = "B";
  EXPECT_FALSE(is_used(2));
}

TEST_F(LibraryContest, WithoutTuningOnlyANamedLibraryIsUsed) {
  const ScopedEnvironment untuned("TEMPER_TUNE", "0");
  EXPECT_FALSE(is_used(0.5));
  EXPECT_EQ(opened, 0);
  const ScopedEnvironment named("TEMPER_TEST_LIBRARY", file);
  EXPECT_TRUE(is_used(2));
  EXPECT_EQ(clock, 0);
}

TEST_F(LibraryContest, ABrokenLibraryIsComplainedOfOnceUnlessItIsNamed) {
  const auto complains = [&] {
    EXPECT_FALSE(is_used(0.5, [] { fail("no kernel"); }));
    return said.find("no kernel") != std::string::npos;
  };
  EXPECT_TRUE(complains());
  EXPECT_FALSE(complains());
  const ScopedEnvironment named("TEMPER_TEST_LIBRARY", file);
  EXPECT_TRUE(complains());
  EXPECT_TRUE(complains());
}

TEST_F(LibraryContest, LackOfMemoryIsNotHeldAgainstIt) {
  EXPECT_FALSE(is_used(0.5, [] { fail(ErrorCode::kOutOfMemory, "full"); }));
  EXPECT_TRUE(is_used(0.5));
}

TEST_F(LibraryContest, OneThatEndsTwoRunsIsLeftOutOfTheThird) {
  for (int run = 0; run < 2; ++run)
    EXPECT_THROW(is_used(0.5, [] { throw std::logic_error("as a crash would"); }), std::logic_error);
  EXPECT_FALSE(is_used(0.5));
  EXPECT_EQ(opened, 0);
}

}  // namespace
}  // namespace temper
