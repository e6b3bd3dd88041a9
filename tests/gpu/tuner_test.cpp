#include "backend/gpu/compile/tuner.h"

#include <array>
#include <cstdlib>
#include <cstring>

#include "base/integers.h"
#include "support/open_gpu.h"
#include "support/support.h"

namespace temper::gpu {
namespace {

using enum ops::Layout;

// How each of Apple's three shapes behaves on a made-up GPU, and what was asked of that GPU.
struct Script {
  std::array<double, 3> seconds{1, 1, 1};
  int unbuildable = -1;
  int wrong = -1;
  std::string name = "A";
  int64_t available = INT64_MAX;

  int batches = 0;
  int launches = 0;
  int last_shape = -1;
  int64_t held = 0, peak = 0;
};

class ScriptedDriver final : public Driver {
 public:
  explicit ScriptedDriver(Script& script) : script_(script), info_{.id = "scripted", .name = script.name} {}

  const DeviceInfo& info() const override { return info_; }
  const Chip& chip() const override { return chip_; }
  Prelude prelude() const override { return {}; }
  std::string compiler() const override { return "none"; }
  int64_t available_bytes() const override { return script_.available; }
  void wait() override {}

  std::shared_ptr<void> allocate(int64_t bytes) override {
    script_.peak = std::max(script_.peak, script_.held += bytes);
    return {std::calloc(bytes, 1), [this, bytes](void* buffer) {
              script_.held -= bytes;
              std::free(buffer);
            }};
  }

  void write(BufferView to, const void* from, int64_t bytes) override {
    std::memcpy(static_cast<char*>(to.buffer) + to.offset, from, bytes);
  }

  void read(BufferView from, void* to, int64_t bytes) override {
    std::memcpy(to, static_cast<char*>(from.buffer) + from.offset, bytes);
  }

  // A kernel is the number of its shape.
  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override {
    ++script_.batches;
    std::vector<BuiltKernel> built;
    for (const KernelText& text : texts) {
      const auto has = [&](const char* line) { return text.source.find(line) != std::string::npos; };
      const int shape = int{has("#define BLOCK_M 128\n")} + int{has("#define BLOCK_N 128\n")};
      built.push_back(shape == script_.unbuildable ? BuiltKernel{nullptr, "too many registers"}
                                                   : BuiltKernel{std::make_shared<int>(shape), ""});
    }
    return built;
  }

  void launch(void* kernel, const Launch& launch) override {
    ++script_.launches;
    script_.last_shape = *static_cast<int*>(kernel);
    clock_ += script_.seconds.at(script_.last_shape);
    static_cast<char*>(launch.buffers[4].buffer)[1000] = script_.last_shape == script_.wrong ? 2 : 1;
  }

  Timing time(const std::function<void()>& work) override {
    clock_ = 0;
    work();
    return [seconds = clock_] { return seconds; };
  }

 private:
  Script& script_;
  DeviceInfo info_;
  Chip chip_{"apple", Family::kApple, 32, 32 * kKiB, 200, true};
  double clock_ = 0;
};

class Tuner : public ::testing::Test {
 protected:
  static size_t choice(Script& script, DType weight = DType::kBF16) {
    return tuned_matmul_shape(*share(std::make_unique<ScriptedDriver>(script)), kNT, weight);
  }

  TemporaryFolder folder;
  ScopedEnvironment cache{"TEMPER_CACHE", folder.path()};
  ScopedEnvironment tuning{"TEMPER_TUNE", "1"};
};

TEST_F(Tuner, TakesTheFastestShapeAndGivesItsMemoryBack) {
  Script script{.seconds = {1, 0.9, 0.8}};
  const auto gpu = share(std::make_unique<ScriptedDriver>(script));
  EXPECT_EQ(tuned_matmul_shape(*gpu, kNT, DType::kBF16), 2);
  EXPECT_EQ(tuned_matmul_shape(*gpu, kNN, DType::kBF16), 2);
  EXPECT_EQ(script.batches, 1);
  EXPECT_EQ(script.held, 0);
  EXPECT_LE(script.peak, 64'000'000);
}

TEST_F(Tuner, KeepsTheDefaultForASmallGain) {
  Script script{.seconds = {1, 0.98, 1.5}};
  EXPECT_EQ(choice(script), 0);
}

TEST_F(Tuner, SkipsShapesThatAreWrongOrCannotBeBuilt) {
  Script wrong{.seconds = {1, 0.9, 0.5}, .wrong = 2};
  EXPECT_EQ(choice(wrong), 1);
  Script unbuildable{.seconds = {1, 0.5, 0.9}, .unbuildable = 1, .name = "B"};
  EXPECT_EQ(choice(unbuildable), 2);
  Script no_default{.seconds = {1, 0.5, 0.9}, .unbuildable = 0, .name = "C"};
  EXPECT_EQ(choice(no_default), 0);
}

TEST_F(Tuner, RemembersForEachDeviceAndKindOfWeight) {
  Script first{.seconds = {1, 0.5, 1}};
  EXPECT_EQ(choice(first), 1);
  Script later{.seconds = {1, 1, 0.5}};
  EXPECT_EQ(choice(later), 1);
  EXPECT_EQ(later.batches + later.launches, 0);
  EXPECT_EQ(choice(later, DType::kNF4), 2);
  later.name = "B";
  EXPECT_EQ(choice(later), 2);
}

TEST_F(Tuner, LeavesNoChoiceBehindWhenSwitchedOffOrShortOfMemory) {
  Script script{.seconds = {1, 0.5, 1}};
  {
    const ScopedEnvironment off("TEMPER_TUNE", "0");
    EXPECT_EQ(choice(script), 0);
  }
  script.available = kMiB;
  EXPECT_EQ(choice(script), 0);
  EXPECT_EQ(script.launches, 0);
  script.available = INT64_MAX;
  EXPECT_EQ(choice(script), 1);
}

TEST_F(Tuner, OnlyLargeProductsThatWillRunAreTuned) {
  Script script{.seconds = {1, 1, 0.5}};
  const auto backend = open_gpu(std::make_unique<ScriptedDriver>(script));
  const auto product = [&](int64_t m, int64_t n, int64_t k) {
    const auto matrix = [&](int64_t rows, int64_t cols) {
      return backend->allocate(DType::kBF16, rows, cols);
    };
    return [&, op = ops::Matmul{.a = matrix(m, k), .b = matrix(n, k), .out = matrix(m, n)}] {
      backend->run(op);
    };
  };
  const auto large = product(2048, 2048, 512);
  backend->count_only(large);
  backend->prepare(product(8, 2048, 512));
  backend->prepare(product(2048, 128, 512));
  EXPECT_EQ(script.launches, 0);

  backend->prepare(large);
  script.last_shape = -1;
  large();
  EXPECT_EQ(script.last_shape, 2);

  const ScopedEnvironment forced("TEMPER_GEMM_SHAPE", "3");
  EXPECT_THAT(error_of(large), HasSubstr("TEMPER_GEMM_SHAPE must be from 0 to 2"));
}

}  // namespace
}  // namespace temper::gpu
