// Routing to a vendor's library, with a fake one. These need TEMPER_DEVICE=cuda, real or emulated.

#include <random>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "backend/check/operand_values.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/library_gpu.h"
#include "backend/devices/self_check.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/libraries.h"
#include "backend/gpu/module/blaslt.h"
#include "base/error.h"
#include "support/support.h"

namespace temper {
namespace {

using ::testing::IsEmpty;
using ::testing::MatchesRegex;
using ::testing::Not;

// Takes the matrix products that cuBLASLt would, and works them out on the CPU.
class FakeLibrary final : public gpu::Library {
 public:
  enum class Flaw { kNone, kWrong, kNoPlan, kRefusesTwoRows };
  static constexpr int64_t kWorkspace = 512;  // less than the portable kernel's

  // Verdicts are cached under the name.
  FakeLibrary(Flaw flaw, std::string name) : flaw_(flaw), name_(std::move(name)) {}

  std::string name() const override { return name_; }
  bool takes(const ops::Op& op) const override { return gpu::blaslt::suits(op); }
  int64_t workspace_bytes(const ops::Op& /*op*/) const override { return kWorkspace; }
  bool may_refuse() const override { return flaw_ == Flaw::kRefusesTwoRows; }
  void dry_run(const ops::Op& /*op*/) override { ++dry_runs; }

  std::vector<Failure> prepare() override {
    if (flaw_ == Flaw::kNoPlan) return {{"matmul", "no plan"}};
    return {};
  }

  void run(const ops::Op& any, gpu::BufferView workspace) override {
    ++runs;
    EXPECT_NE(workspace.buffer, nullptr);
    ops::Matmul op = std::get<ops::Matmul>(any);
    if (may_refuse() && op.out.rows == 2) fail("no kernel for two rows");
    if (flaw_ == Flaw::kWrong) op.scale *= 2;
    run_elsewhere(op, *home, *cpu_);
  }

  Backend* home = nullptr;
  int dry_runs = 0;
  int runs = 0;

 private:
  Flaw flaw_;
  std::string name_;
  std::unique_ptr<Backend> cpu_ = open_cpu();
};

template <class Action>
std::string said_by(Action action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

class Routing : public ::testing::Test {
 protected:
  void SetUp() override {
    if (environment("TEMPER_DEVICE") != "cuda")
      GTEST_SKIP() << "set TEMPER_DEVICE to cuda, or run this under emulate nvidia";
  }

  void open(gpu::Libraries libraries) {
    product = {};
    backend = open_checked_gpu(gpu::cuda::open(0), {}, std::move(libraries));
    const auto matrix = [&](const std::vector<float>& values) {
      Tensor made = backend->allocate(DType::kBF16, 2, 2);
      backend->write(made, values);
      return made;
    };
    product = {.a = matrix({1, 2, 3, 4}), .b = matrix({5, 6, 7, 8}), .out = matrix({0, 0, 0, 0})};
  }

  void open(FakeLibrary::Flaw flaw) {
    library = std::make_shared<FakeLibrary>(flaw, name);
    open({{library}, {}});
    library->home = backend.get();
  }

  // Returns all that was said.
  std::string expect_right_product() {
    std::string said = said_by([&] { backend->prepare([&] { backend->run(product); }); });
    const int64_t allocations = backend->allocation_count();
    backend->run(product);
    EXPECT_EQ(backend->read_floats(product.out), (std::vector<float>{17, 23, 39, 53}));
    EXPECT_EQ(backend->allocation_count(), allocations);
    return said;
  }

  std::string name = "Fake " + std::to_string(std::random_device()());
  std::shared_ptr<FakeLibrary> library;
  std::unique_ptr<Backend> backend;
  ops::Matmul product;
};

TEST_F(Routing, ASoundLibraryIsCheckedOnceAndThenUsed) {
  open(FakeLibrary::Flaw::kNone);
  EXPECT_TRUE(backend->has_matmul_library());
  EXPECT_THAT(backend->details(), HasSubstr(name));
  EXPECT_EQ(expect_right_product(), "");
  EXPECT_GT(library->runs, 1);

  open(FakeLibrary::Flaw::kNone);
  EXPECT_EQ(expect_right_product(), "");
  EXPECT_EQ(library->runs, 1);
}

TEST_F(Routing, AProductThatIsRefusedInMidRunGoesToThePortableKernel) {
  open(FakeLibrary::Flaw::kRefusesTwoRows);
  backend->prepare([&] { backend->run(product); });
  EXPECT_THAT(said_by([&] { backend->run(product); }),
              HasSubstr("no kernel for two rows, so the portable kernels"));
  EXPECT_EQ(backend->read_floats(product.out), (std::vector<float>{17, 23, 39, 53}));
  EXPECT_EQ(said_by([&] { backend->run(product); }), "");
}

TEST_F(Routing, AWrongLibraryGivesWayToThePortableKernel) {
  for (const bool remembered : {false, true}) {
    open(FakeLibrary::Flaw::kWrong);
    EXPECT_THAT(
        expect_right_product(),
        MatchesRegex("warning: matmul failed its self-check with Fake[^\n]*portable kernels[^\n]*\n"));
    EXPECT_EQ(library->runs, remembered ? 0 : 1);
    EXPECT_EQ(expect_right_product(), "");
  }
}

TEST_F(Routing, ALibraryWithoutAPlanGivesWayToThePortableKernel) {
  open(FakeLibrary::Flaw::kNoPlan);
  EXPECT_THAT(expect_right_product(), MatchesRegex("warning: matmul [^\n]*no plan[^\n]*slower[^\n]*\n"));
  EXPECT_EQ(library->runs, 0);
}

TEST_F(Routing, MeasuringTakesTheSameScratchAndLeavesNoTrace) {
  open(FakeLibrary::Flaw::kWrong);
  const int64_t measured = backend->count_only([&] { backend->run(product); });
  EXPECT_EQ(said_by([&] { backend->reserve(measured); }), "");
  EXPECT_EQ(library->dry_runs + library->runs, 0);
  EXPECT_GE(measured, FakeLibrary::kWorkspace);
  EXPECT_EQ(backend->dry_run([&] { backend->run(product); }), measured);
}

TEST_F(Routing, AMissingLibraryIsNamedOnceAndOnlyIfItWouldServe) {
  const auto missing = [](std::string_view op) {
    return gpu::MissingLibrary{[op](const ops::Op& each) { return ops::name_of(each) == op; },
                               fmt::format("none for {}", op)};
  };
  open({{}, {missing("matmul"), missing("attention")}});
  EXPECT_FALSE(backend->has_matmul_library());
  EXPECT_EQ(expect_right_product(), "warning: none for matmul\n");
  EXPECT_EQ(expect_right_product(), "");
}

TEST_F(Routing, WithoutTheSelfCheckAWrongLibraryShows) {
  library = std::make_shared<FakeLibrary>(FakeLibrary::Flaw::kWrong, name);
  LibraryGpu unchecked(gpu::share(gpu::cuda::open(0)), {}, {{library}, {}});
  library->home = &unchecked;
  const auto product = [](CaseTensors& t) -> ops::Op {
    return ops::Matmul{.a = t.input(3, 8), .b = t.input(5, 8), .out = t.output(3, 5)};
  };

  EXPECT_NE(check_case({"plain", product}, unchecked, *open_cpu()), std::nullopt);
}

TEST_F(Routing, ALibraryThatCannotBeLoadedComesWithARemedyUnlessItIsOff) {
  const ScopedEnvironment cublas("TEMPER_CUBLASLT", "/no/such/library.so");
  const ScopedEnvironment cudnn("TEMPER_CUDNN", "off");
  const auto driver = gpu::cuda::open(0);
  if (!driver->chip().matrix_unit) GTEST_SKIP() << "this chip has no use for them";
  const gpu::Libraries libraries = gpu::cuda::open_libraries(*driver);
  EXPECT_THAT(libraries.found, IsEmpty());
  ASSERT_EQ(libraries.missing.size(), 1);
  EXPECT_THAT(libraries.missing[0].message, AllOf(HasSubstr("/no/such/library.so"), HasSubstr("slower"),
                                                  HasSubstr("pip install"), Not(HasSubstr("\n"))));
}

TEST_F(Routing, PortableOptionsLookForNoLibrary) {
  const ScopedEnvironment cublas("TEMPER_CUBLASLT", "/no/such/library.so");
  const auto said_with = [](const DeviceOptions& options) {
    const auto device = open_device(options);
    const Tensor square{.type = DType::kBF16, .rows = 8, .cols = 8, .stride = 8};
    return said_by([&] {
      device->count_only([&] { device->run(ops::Matmul{.a = square, .b = square, .out = square}); });
    });
  };
  EXPECT_THAT(said_with({.device = "cuda"}), HasSubstr("cuBLASLt"));
  EXPECT_EQ(said_with({.device = "cuda", .portable = true}), "");
  EXPECT_EQ(said_with({.device = "cuda", .apple_shapes = true}), "");
}

TEST(Cudnn, LeavesShortRowsAndOtherPatternsToThePortableKernels) {
  gpu::Chip chip{.target = "sm_90"};
  const auto takes = [&](int64_t segments, int64_t longest, int64_t head_size) {
    const ops::Attention op{.k = {.cols = 8 * head_size},
                            .head_size = head_size,
                            .segments = {.rows = segments > 0 ? 1 : 0, .cols = segments + 1},
                            .longest = longest};
    return std::pair(gpu::cuda::suits_cudnn(op, chip),
                     gpu::cuda::suits_cudnn(ops::AttentionBackward{op}, chip));
  };
  EXPECT_EQ(takes(4, 2048, 128), std::pair(true, true));
  EXPECT_EQ(takes(1, 512, 64), std::pair(true, true));
  EXPECT_EQ(takes(4, 2048, 256), std::pair(true, false));
  EXPECT_EQ(takes(64, 512, 128), std::pair(true, false));
  EXPECT_EQ(takes(64, 512, 64), std::pair(false, false));
  EXPECT_EQ(takes(0, 0, 128), std::pair(false, false));
  EXPECT_EQ(takes(4, 2048, 100), std::pair(false, false));
  chip.warpgroups = true;
  EXPECT_EQ(takes(4, 1000, 128), std::pair(true, false));
  EXPECT_EQ(takes(4, 1000, 64), std::pair(false, false));
  EXPECT_EQ(takes(4, 1000, 96), std::pair(true, true));
  EXPECT_EQ(takes(4, 2048, 128), std::pair(true, true));
  chip = {.target = "sm_100"};
  EXPECT_EQ(takes(4, 2048, 256), std::pair(false, false));
}

TEST(Cublas, TakesAnExtraProductOnlyWhereItContinuesTheMainOne) {
  const auto matrix = [](int64_t rows, int64_t cols) {
    return Tensor{std::make_shared<int>(), 0, DType::kBF16, rows, cols, cols};
  };
  const Tensor a = matrix(5, 96), weight = matrix(96, 96);
  ops::Matmul op{ops::Layout::kNT,     a.slice_cols(0, 64),       weight.slice_cols(0, 64),
                 a.slice_cols(64, 16), weight.slice_cols(64, 16), matrix(5, 96)};
  EXPECT_TRUE(gpu::blaslt::suits(op));
  op.extra_b = weight.slice_cols(72, 16);
  EXPECT_FALSE(gpu::blaslt::suits(op));
  op.extra_b = matrix(96, 96).slice_cols(64, 16);
  EXPECT_FALSE(gpu::blaslt::suits(op));

  op.layout = ops::Layout::kNN;
  op.b = weight.slice_rows(0, 64);
  op.extra_b = weight.slice_rows(64, 16);
  EXPECT_TRUE(gpu::blaslt::suits(op));
  op.extra_a.stride = 16;
  EXPECT_FALSE(gpu::blaslt::suits(op));
}

}  // namespace
}  // namespace temper
