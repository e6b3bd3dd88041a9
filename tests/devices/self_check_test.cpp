// Training and `doctor` with kernels broken on purpose. These need TEMPER_DEVICE=cuda, real or emulated.

#include "backend/devices/self_check.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <random>
#include <set>
#include <thread>

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "jobs/doctor.h"
#include "support/open_gpu.h"
#include "tiny_llama/tiny_llama.h"
#include "train/trainer.h"

namespace temper {
namespace {

// Replaces `from` in the kernels that also hold `marker`.
struct Sabotage {
  std::string from, to, marker;
  bool takes_the_device_down = false;  // when such a kernel is launched
};

const Sabotage kWrongMatrixUnit{"left[i], right, kTilesN", "left[0], right, kTilesN", "mma.sync"};
const Sabotage kWrongOnAnyTiles{"p.n - c, p.scale,", "p.n - c, 2 * p.scale,", "ENTRY(temper_matmul,"};
const Sabotage kWrongSwiGlu{"= factor * a.value;", "= a.value;", "ENTRY(temper_swiglu_with_lora,"};
const Sabotage kUncompilableRope{"const Vec8 cosine", "const Nonsense cosine", "ENTRY(temper_rope,"};

class SabotagedDriver final : public gpu::Driver {
 public:
  explicit SabotagedDriver(const Sabotage& sabotage) : sabotage_(sabotage) {}

  const DeviceInfo& info() const override { return real_->info(); }
  const gpu::Chip& chip() const override { return real_->chip(); }
  gpu::Prelude prelude() const override { return real_->prelude(); }
  // Verdicts are cached under the compiler's name, so these stay apart from the real ones.
  std::string compiler() const override { return name_ + sabotage_.to; }
  int64_t available_bytes() const override { return real_->available_bytes(); }
  std::shared_ptr<void> allocate(int64_t bytes) override { return real_->allocate(bytes); }
  void write(gpu::BufferView to, const void* from, int64_t bytes) override { real_->write(to, from, bytes); }
  void read(gpu::BufferView from, void* to, int64_t bytes) override { real_->read(from, to, bytes); }

  void wait() override {
    if (down_) fail("the device is down");
    real_->wait();
  }

  void launch(void* kernel, const gpu::Launch& launch) override {
    ++launches;
    down_ = down_ || fatal_.contains(kernel);
    if (down_) wait();
    real_->launch(kernel, launch);
  }

  std::vector<gpu::BuiltKernel> build(std::span<const gpu::KernelText> texts) override {
    std::vector<gpu::KernelText> broken(texts.begin(), texts.end());
    for (gpu::KernelText& text : broken) {
      const size_t at = text.source.find(sabotage_.from);
      if (at == std::string::npos || text.source.find(sabotage_.marker) == std::string::npos) continue;
      text.source.replace(at, sabotage_.from.size(), sabotage_.to);
    }
    std::vector<gpu::BuiltKernel> built = real_->build(broken);
    for (size_t i = 0; i < built.size(); ++i) {
      if (sabotage_.takes_the_device_down && broken[i].source != texts[i].source)
        fatal_.insert(built[i].handle.get());
    }
    return built;
  }

  static inline int launches = 0;

 private:
  static inline const std::string name_ = "saboteur " + std::to_string(std::random_device()());
  std::unique_ptr<gpu::Driver> real_ = gpu::cuda::open(0);
  Sabotage sabotage_;
  std::set<void*> fatal_;
  bool down_ = false;
};

class SelfCheck : public ::testing::Test {
 protected:
  void SetUp() override {
    if (environment("TEMPER_DEVICE") != "cuda")
      GTEST_SKIP() << "set TEMPER_DEVICE to cuda, or run this under emulate nvidia";
  }

  static std::vector<float> losses_on(std::unique_ptr<Backend> backend) {
    const TinyLlama t(std::move(backend));
    SftTrainer trainer(*t.model, t.plan());
    std::vector<float> losses(3);
    for (float& loss : losses) loss = static_cast<float>(trainer.step(t.rows, 1e-2).loss.mean());
    return losses;
  }

  static std::unique_ptr<Backend> checked(const Sabotage& sabotage, bool allow_cpu_fallback = false) {
    return open_checked_gpu(std::make_unique<SabotagedDriver>(sabotage),
                            {.allow_cpu_fallback = allow_cpu_fallback});
  }

  // Returns all that was said.
  std::string expect_right_losses(std::unique_ptr<Backend> backend) const {
    ::testing::internal::CaptureStderr();
    const std::vector<float> losses = losses_on(std::move(backend));
    std::string said = ::testing::internal::GetCapturedStderr();
    EXPECT_LT(relative_error(losses, right), kTolerance);
    return said;
  }

  static auto is_one_warning(const char* op, const char* remedy) {
    return ::testing::MatchesRegex(std::string("warning: ") + op + " failed its self-check[^\n]*" + remedy +
                                   "[^\n]*\n");
  }

  static constexpr double kTolerance = 2e-3;
  std::vector<float> right = losses_on(open_cpu());
};

TEST_F(SelfCheck, SoundKernelsAreCheckedOnceAndInSilence) {
  std::vector<int> launches;
  for (int run = 0; run < 2; ++run) {
    SabotagedDriver::launches = 0;
    EXPECT_EQ(expect_right_losses(checked({"", "", "in no kernel"})), "");
    launches.push_back(SabotagedDriver::launches);
  }
  SabotagedDriver::launches = 0;
  losses_on(gpu::open_gpu(std::make_unique<SabotagedDriver>(Sabotage{"", "", "in no kernel"})));
  EXPECT_GT(launches[0], SabotagedDriver::launches);
  EXPECT_EQ(launches[1], SabotagedDriver::launches);
}

TEST_F(SelfCheck, AWrongMatrixKernelMovesToPlainTiles) {
  EXPECT_GT(
      relative_error(losses_on(gpu::open_gpu(std::make_unique<SabotagedDriver>(kWrongMatrixUnit))), right),
      kTolerance);
  for (int run = 0; run < 2; ++run) {  // the second has the verdict from the cache
    EXPECT_THAT(expect_right_losses(checked(kWrongMatrixUnit)),
                is_one_warning("matmul", "without the matrix unit"));
  }
}

TEST_F(SelfCheck, AKernelThatIsWrongInOneShapeMovesToAnother) {
  const Sabotage of_default{kWrongOnAnyTiles.from, "p.n - c, 3 * p.scale,", "#define BLOCK_N 256\n"};
  EXPECT_GT(relative_error(losses_on(gpu::open_gpu(std::make_unique<SabotagedDriver>(of_default))), right),
            kTolerance);
  for (int run = 0; run < 2; ++run)
    EXPECT_THAT(expect_right_losses(checked(of_default)), is_one_warning("matmul", "in another shape"));
}

TEST_F(SelfCheck, AWrongSmallKernelMovesToTheCpu) {
  EXPECT_THAT(expect_right_losses(checked(kWrongSwiGlu)), is_one_warning("swiglu", "on the CPU"));
}

TEST_F(SelfCheck, AKernelThatDoesNotCompileMovesToTheCpu) {
  EXPECT_THAT(expect_right_losses(checked(kUncompilableRope)),
              AllOf(is_one_warning("rope", "on the CPU"), HasSubstr("cannot build")));
}

TEST_F(SelfCheck, AKernelThatTakesTheDeviceDownTwiceIsAvoided) {
  const Sabotage fatal{"FUNCTION void rope(", "FUNCTION void  rope(", "ENTRY(temper_rope,", true};
  for (int run = 0; run < 2; ++run)
    EXPECT_THAT(error_of([&] { losses_on(checked(fatal)); }), HasSubstr("self-check of rope"));
  EXPECT_THAT(expect_right_losses(checked(fatal)),
              AllOf(is_one_warning("rope", "on the CPU"), HasSubstr(".verdict")));
}

TEST(Verdicts, RunsThatStartTogetherDoNotTakeEachOtherForCrashes) {
  const TemporaryFolder cache;
  const ScopedEnvironment variable("TEMPER_CACHE", cache.path());
  std::atomic<int> checkers = 0;
  const auto run = [&] {
    bool began = false;
    const OpCase slow{"slow", [&](CaseTensors& tensors) {
                        if (!std::exchange(began, true))
                          std::this_thread::sleep_for(std::chrono::milliseconds(200));
                        return op_cases().front().make(tensors);
                      }};
    auto fault = temper::SelfCheck(1).find_fault("any", {{slow.name, slow}}, *open_cpu(1));
    checkers += began ? 1 : 0;
    return fault;
  };
  std::vector<std::future<temper::SelfCheck::Fault>> runs(4);
  for (auto& each : runs) each = std::async(std::launch::async, run);
  for (auto& each : runs) EXPECT_EQ(each.get(), std::nullopt);
  EXPECT_EQ(checkers, 1);
}

TEST_F(SelfCheck, MatrixProductsMoveToTheCpuOnlyIfAllowed) {
  EXPECT_THAT(error_of([] { losses_on(checked(kWrongOnAnyTiles)); }),
              AllOf(HasSubstr("matmul"), HasSubstr("--allow-cpu-fallback")));
  EXPECT_THAT(expect_right_losses(checked(kWrongOnAnyTiles, true)), is_one_warning("matmul", "on the CPU"));
}

// The difference from the CPU in the table's first case of `op`, and all that was said.
std::pair<std::optional<std::string>, std::string> try_first_case(const std::string& op, Backend& backend) {
  const auto found =
      std::ranges::find_if(op_cases(), [&](const OpCase& each) { return each.name.starts_with(op + "/"); });
  ::testing::internal::CaptureStderr();
  std::optional<std::string> difference;
  try {
    difference = check_case(*found, backend, *open_cpu());
  } catch (const Error& error) {
    difference = error.what();
  }
  return {difference, ::testing::internal::GetCapturedStderr()};
}

TEST_F(SelfCheck, AWrongSamplerMovesToTheCpu) {
  const Sabotage wrong{"tokens[t.group_x] = token;", "tokens[t.group_x] = 0;", "ENTRY(temper_sample,"};
  EXPECT_THAT(try_first_case("sample", *checked(wrong)),
              ::testing::Pair(std::nullopt, is_one_warning("sample", "on the CPU")));
}

TEST_F(SelfCheck, TheCacheMovesToTheCpuOnlyIfAllowed) {
  const Sabotage wrong{"slot = slots[part.row];", "slot = int(part.row);", "ENTRY(temper_store_keys,"};
  EXPECT_THAT(try_first_case("store_keys", *checked(wrong)).first,
              ::testing::Optional(HasSubstr("--allow-cpu-fallback")));
  EXPECT_THAT(try_first_case("store_keys", *checked(wrong, true)),
              ::testing::Pair(std::nullopt, is_one_warning("store_keys", "on the CPU")));
}

TEST_F(SelfCheck, DoctorNamesTheFailingOpWithItsDiagnostics) {
  const DoctorReport report =
      examine(*gpu::open_gpu(std::make_unique<SabotagedDriver>(kUncompilableRope)), *open_cpu());
  EXPECT_GT(report.passed, 80);
  ASSERT_GT(report.failed.size(), 1);
  for (const auto& [check, problem] : report.failed) {
    EXPECT_TRUE(check.starts_with("rope/") || check == "training") << check;
    EXPECT_THAT(problem, AllOf(HasSubstr("heads.h"), HasSubstr("Nonsense")));
  }
}

}  // namespace
}  // namespace temper
