#include <array>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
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
  int fatal = -1;
  int wrong = -1;
  float error = 1;
  std::string name = "A";
  int64_t available = INT64_MAX;

  int launches = 0;
  std::vector<int> shapes;  // of the launches that had a choice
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

  // A kernel is the number of its shape, or 3 if it has no others.
  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override {
    std::vector<BuiltKernel> built;
    for (const KernelText& text : texts) {
      const auto has = [&](const char* line) { return text.source.find(line) != std::string::npos; };
      int shape = 3;
      if (text.entry == "temper_matmul")
        shape = int{has("#define BLOCK_K 32\n")} + int{has("#define BLOCK_N 128\n")};
      if (text.entry.starts_with("temper_attention"))
        shape = has("#define VIA_REGISTERS 1\n") ? 1 : has("#define TILE_ROWS 8\n") ? 0 : 2;
      if (text.entry == "temper_project")
        shape = has("#define WAVE_ROWS 2\n")                                ? 1
                : has("#define WAVE_ROWS 0\n") || has("#define TOKENS 2\n") ? 2
                                                                            : 0;
      built.push_back(shape == script_.unbuildable ? BuiltKernel{nullptr, "too many registers"}
                                                   : BuiltKernel{std::make_shared<int>(shape), ""});
    }
    return built;
  }

  void launch(void* kernel, const Launch& launch) override {
    ++script_.launches;
    const int shape = *static_cast<int*>(kernel);
    if (shape == 3) return;
    if (shape == script_.fatal) fail("the device is down");
    script_.shapes.push_back(shape);
    clock_ += script_.seconds.at(shape);
    // A product's last buffer is for partial results.
    const BufferView result = launch.buffers[launch.buffers.size() - (launch.buffers.size() == 6 ? 2 : 1)];
    static_cast<float*>(result.buffer)[result.offset / 4 + 100] =
        shape == script_.wrong ? 1 + script_.error : 1;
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
  using MakeOp = ops::Op (*)(Backend&);

  template <ops::Layout kLayout = kNT, DType kWeight = DType::kBF16, DType kOut = DType::kBF16>
  static ops::Op product(Backend& on) {
    return ops::Matmul{.layout = kLayout,
                       .a = on.allocate(DType::kBF16, 1024, 1024),
                       .b = on.allocate(kWeight, 1024, 1024),
                       .out = on.allocate(kOut, 1024, 1024)};
  }

  static ops::Op attention(Backend& on) {
    const auto heads = [&] { return on.allocate(DType::kBF16, 256, 128); };
    const Tensor keys = on.allocate(DType::kI32, 1, 256);
    return ops::Attention{.q = heads(),
                          .k = heads(),
                          .v = heads(),
                          .key_begin = keys,
                          .key_end = keys,
                          .out = heads(),
                          .log_sum_exp = on.allocate(DType::kF32, 1, 256),
                          .head_size = 128,
                          .scale = 1};
  }

  static ops::Op attention_backward(Backend& on) {
    const auto heads = [&] { return on.allocate(DType::kBF16, 256, 128); };
    return ops::AttentionBackward{std::get<ops::Attention>(attention(on)), heads(), heads(), heads(),
                                  heads()};
  }

  template <int kRows>
  static ops::Op projection(Backend& on) {
    return ops::Project{.x = on.allocate(DType::kBF16, kRows, 256),
                        .norm_weight = on.allocate(DType::kF32, 1, 256),
                        .weights = {on.allocate(DType::kQ40, 256, 256)},
                        .out = on.allocate(DType::kBF16, kRows, 256)};
  }

  // The shapes that the op runs in, on a device that has just been opened.
  static std::vector<int> choices(Script& script, MakeOp make) {
    const auto backend = open_gpu(std::make_unique<ScriptedDriver>(script));
    const ops::Op op = make(*backend);
    script.launches = 0;
    backend->prepare([&] { backend->run(op); });
    const int timed = script.launches;
    script.shapes.clear();
    backend->run(op);
    script.launches = timed;
    return script.shapes;
  }

  static int choice(Script& script, MakeOp make = product) { return choices(script, make).at(0); }

  TemporaryFolder folder;
  ScopedEnvironment cache{"TEMPER_CACHE", folder.path()};
  ScopedEnvironment tuning{"TEMPER_TUNE", "1"};
};

TEST_F(Tuner, TakesTheFastestShapeOfEveryKindOfKernel) {
  for (const int best : {1, 2}) {
    Script script{.name = std::to_string(best)};
    script.seconds.at(best) = 0.8;
    for (const MakeOp make : {product<kNT>, product<kNN>, product<kTN, DType::kBF16, DType::kF32>, attention,
                              projection<1>, projection<3>})
      EXPECT_THAT(choices(script, make), ElementsAre(best));
    EXPECT_THAT(choices(script, attention_backward), ElementsAre(best, best));
    EXPECT_EQ(script.held, 0);
  }
}

TEST_F(Tuner, TakesLittleMemory) {
  for (const MakeOp make :
       {product<kNT>, product<kTN, DType::kBF16, DType::kF32>, attention_backward, projection<1>}) {
    Script untuned, script;
    choices(script, make);
    const ScopedEnvironment off("TEMPER_TUNE", "0");
    choices(untuned, make);
    EXPECT_GT(script.launches, 0);
    EXPECT_LE(script.peak - untuned.peak, 64'000'000);
  }
}

TEST_F(Tuner, HoldsTheContestsOfBothPassesTogether) {
  Script script;
  choice(script, product<kNT>);
  choice(script, product<kNN>);
  EXPECT_EQ(script.launches, 0);
}

TEST_F(Tuner, OnlyDecodingMayDifferByRounding) {
  Script close{.seconds = {1, 0.9, 0.5}, .wrong = 2, .error = 1e-3F};
  EXPECT_EQ(choice(close, projection<1>), 2);
  EXPECT_EQ(choice(close, attention), 1);
  Script far{.seconds = {1, 0.9, 0.5}, .wrong = 2, .error = 0.02F, .name = "B"};
  EXPECT_EQ(choice(far, projection<1>), 1);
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
  EXPECT_THAT(error_of([&] { choice(no_default); }), HasSubstr("too many registers"));
}

TEST_F(Tuner, GivesUpAContestThatTwiceTookTheDeviceDown) {
  Script script{.seconds = {1, 0.5, 1}, .fatal = 2};
  for (int run = 0; run < 2; ++run)
    EXPECT_THAT(error_of([&] { choice(script, attention); }), HasSubstr("down"));
  EXPECT_EQ(choice(script, attention), 0);
}

TEST_F(Tuner, RemembersForEachDeviceAndKindOfWeight) {
  Script first{.seconds = {1, 0.5, 1}};
  EXPECT_EQ(choice(first), 1);
  Script later{.seconds = {1, 1, 0.5}};
  EXPECT_EQ(choice(later), 1);
  EXPECT_EQ(later.launches, 0);
  EXPECT_EQ(choice(later, product<kNT, DType::kNF4>), 2);
  later.name = "B";
  EXPECT_EQ(choice(later), 2);
}

TEST_F(Tuner, LeavesNoChoiceBehindWhenSwitchedOffOrShortOfMemory) {
  Script script{.seconds = {1, 0.5, 1}};
  {
    const ScopedEnvironment off("TEMPER_TUNE", "0");
    EXPECT_EQ(choice(script), 0);
  }
  script.available = 40 * kMiB;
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
  script.shapes.clear();
  large();
  EXPECT_THAT(script.shapes, ElementsAre(2));

  const ScopedEnvironment forced("TEMPER_GEMM_SHAPE", "3");
  EXPECT_THAT(error_of(large), HasSubstr("TEMPER_GEMM_SHAPE must be from 0 to 2"));
}

}  // namespace
}  // namespace temper::gpu
