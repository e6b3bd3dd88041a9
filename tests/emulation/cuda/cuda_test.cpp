#include "backend/gpu/cuda/cuda.h"

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "emulation/core/report.h"
#include "support/open_gpu.h"
#include "support/support.h"
#include "system/shared_library.h"

// The real CUDA driver on the stand-in libraries, and those libraries' own rules. It runs under `emulate
// nvidia`.
namespace temper::gpu {
namespace {

using ::testing::ExitedWithCode;

class EmulatedCuda : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(environment("TEMPER_EMULATED_CHIP"), "nvidia") << "run this under `emulate nvidia --exec`";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  template <class... Args>
  static int call(const char* function, Args... args) {
    int (*pointer)(Args...) = (*SharedLibrary::open("libcuda.so.1"))[function];
    return pointer(args...);
  }

  // A kernel `planted(int, float* data)` for 64 threads.
  static BuiltKernel build(Driver& driver, std::string_view body, int group_bytes = 16) {
    const KernelText text{"planted", fmt::format(R"(extern "C" {{
      __device__ unsigned group_bytes = {};
      __global__ void __launch_bounds__(64) planted(int count, float* data) {{ {} }} }})",
                                                 group_bytes, body)};
    return driver.build({&text, 1})[0];
  }

  static void launch(Driver& driver, const BuiltKernel& kernel, BufferView data, Grid grid = {},
                     int threads = 64) {
    const int count = 0;
    driver.launch(kernel.handle.get(), {grid, threads, std::as_bytes(std::span(&count, 1)), {&data, 1}, 1});
    driver.wait();
  }
};

TEST_F(EmulatedCuda, CallsNeedInitAndThenAContext) {
  const auto calls_in_order = [] {
    int count = 0;
    void* address = nullptr;
    const int before_init = call("cuDeviceGetCount", &count);
    call("cuInit", 0);
    fmt::print(stderr, "{} then {}", before_init, call("cuMemAlloc_v2", &address, size_t{16}));
    std::exit(0);
  };
  EXPECT_EXIT(calls_in_order(), ExitedWithCode(0), "3 then 201");
}

TEST_F(EmulatedCuda, LeaksAndDoubleFreesFailTheProcess) {
  const auto free_times = [](int times) {
    {
      const auto driver = cuda::open(0);
      driver->wait();  // makes its context current
      void* address = nullptr;
      call("cuMemAlloc_v2", &address, size_t{16});
      for (int i = 0; i < times; ++i) call("cuMemFree_v2", address);
    }
    std::exit(0);
  };
  EXPECT_EXIT(free_times(1), ExitedWithCode(0), "");
  EXPECT_EXIT(free_times(0), ExitedWithCode(emulator::kViolationStatus), "never freed");
  EXPECT_EXIT(free_times(2), ExitedWithCode(emulator::kViolationStatus), "not a live allocation");
}

TEST_F(EmulatedCuda, SensorsFindTheDeviceByItsUuid) {
  const Reading whole = cuda::open_sensor(0)();
  EXPECT_EQ(whole.memory_used_bytes, int64_t{5} << 30);
  EXPECT_EQ(whole.memory_total_bytes, int64_t{80} << 30);
  EXPECT_EQ(whole.load_percent, 87);
  EXPECT_EQ(whole.temperature_celsius, 61);
  EXPECT_EQ(whole.power_watts, 312.5);
  EXPECT_THAT(error_of([] { cuda::open_sensor(1); }), HasSubstr("find device 1"));

  const ScopedEnvironment mig("TEMPER_EMULATED_MIG", "1");
  const Reading instance = cuda::open_sensor(0)();
  EXPECT_EQ(instance.memory_used_bytes, whole.memory_used_bytes);
  EXPECT_FALSE(instance.load_percent || instance.temperature_celsius || instance.power_watts);
}

TEST_F(EmulatedCuda, MemoryHasALimitAndBounds) {
  const ScopedEnvironment memory("TEMPER_EMULATED_MEMORY", "4096");
  const auto driver = cuda::open(0);
  const auto buffer = driver->allocate(3072);
  EXPECT_EQ(driver->available_bytes(), 1024);
  EXPECT_THAT(error_of([&] { driver->allocate(2048); }), HasSubstr("cuda:0 is out of memory"));
  int64_t value = 1;
  driver->read({buffer.get(), 3064}, &value, 8);
  EXPECT_EQ(value, 0);
  EXPECT_THAT(error_of([&] { driver->write({buffer.get(), 3065}, &value, 8); }),
              HasSubstr("invalid argument"));
}

TEST_F(EmulatedCuda, LaunchesKeepToTheLimits) {
  const auto driver = cuda::open(0);
  const auto data = driver->allocate(256);
  const BuiltKernel kernel = build(*driver, "data[threadIdx.x] = 1;", 227 * 1024);
  ASSERT_EQ(kernel.diagnostics, "");
  launch(*driver, kernel, {data.get(), 0});
  const auto refused = [&](int64_t offset, Grid grid, int threads) {
    return error_of([&] { launch(*driver, kernel, {data.get(), offset}, grid, threads); });
  };
  EXPECT_THAT(refused(256, {}, 64), HasSubstr("invalid argument"));
  EXPECT_THAT(refused(0, {1, 65536, 1}, 64), HasSubstr("invalid argument"));
  EXPECT_THAT(refused(0, {}, 96), HasSubstr("invalid argument"));
  EXPECT_THAT(build(*driver, "", 227 * 1024 + 16).diagnostics, HasSubstr("its group memory"));

  // A fault shows in the wait, and in every call after it.
  EXPECT_THAT(refused(16, {}, 64), HasSubstr("finish its work: an illegal memory access"));
  EXPECT_THAT(error_of([&] { driver->allocate(16); }), HasSubstr("error 700"));
}

TEST_F(EmulatedCuda, PtxWithoutAModelDoesNotCompile) {
  const auto driver = cuda::open(0);
  const auto diagnostics = [&](std::string_view body) { return build(*driver, body).diagnostics; };
  const char* const known = R"(asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(*(unsigned*)data) : "f"({}));)";
  EXPECT_EQ(diagnostics(fmt::format(fmt::runtime(known), "data[1]")), "");
  EXPECT_THAT(diagnostics(fmt::format(fmt::runtime(known), "count")), HasSubstr("takes a float"));
  EXPECT_THAT(diagnostics(R"(asm("lg2.approx.f32 %0, %0;" : "+f"(data[0]));)"), HasSubstr("lg2_approx_f32"));
}

// The real driver, given kernels in which every `from` has become `to`.
class EditingDriver final : public Driver {
 public:
  EditingDriver(std::string from, std::string to) : from_(std::move(from)), to_(std::move(to)) {}

  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override {
    std::vector<KernelText> edited(texts.begin(), texts.end());
    for (KernelText& text : edited) {
      for (size_t at = 0; (at = text.source.find(from_, at)) != std::string::npos; at += to_.size())
        text.source.replace(at, from_.size(), to_);
    }
    return real_->build(edited);
  }

  const DeviceInfo& info() const override { return real_->info(); }
  const Chip& chip() const override { return real_->chip(); }
  Prelude prelude() const override { return real_->prelude(); }
  std::string compiler() const override { return real_->compiler(); }
  int64_t available_bytes() const override { return real_->available_bytes(); }
  std::shared_ptr<void> allocate(int64_t bytes) override { return real_->allocate(bytes); }
  void write(BufferView to, const void* from, int64_t bytes) override { real_->write(to, from, bytes); }
  void read(BufferView from, void* to, int64_t bytes) override { real_->read(from, to, bytes); }
  void launch(void* kernel, const Launch& launch) override { real_->launch(kernel, launch); }
  void wait() override { real_->wait(); }

 private:
  std::unique_ptr<Driver> real_ = cuda::open(0);
  std::string from_, to_;
};

TEST_F(EmulatedCuda, TheTableFindsFaultsPlantedInTheRealKernels) {
  struct Plant {
    const char *op_case, *from, *to;
  };
  const auto cpu = open_cpu();
  for (const Plant& plant : std::initializer_list<Plant>{
           {"matmul/nt_70x16x576", "{ __syncthreads(); }", "{}"},
           {"matmul/nt_70x16x576", "\"n\"(kPending)", "\"n\"(kPending + 1)"},
           {"matmul/nn_70x16x576", "x4.trans.shared", "x4.shared"},
           {"rms_norm_backward/3x4100", "barrier();  // the last reduction has been read", ""}}) {
    const auto op_case = std::ranges::find_if(
        op_cases(), [&](const OpCase& each) { return each.name.starts_with(plant.op_case); });
    ASSERT_NE(op_case, op_cases().end()) << plant.op_case;
    const auto gpu = open_gpu(std::make_unique<EditingDriver>(plant.from, plant.to));
    EXPECT_NE(check_case(*op_case, *gpu, *cpu), std::nullopt) << plant.from;
  }
}

}  // namespace
}  // namespace temper::gpu
