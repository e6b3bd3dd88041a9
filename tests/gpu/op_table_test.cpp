#include "backend/check/op_table.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "backend/check/case_tensors.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"
#include "support/support.h"

// These run on the GPU that $TEMPER_DEVICE names, real or emulated. With $TEMPER_TEST_PLAIN_TILES set, they
// leave its matrix unit unused. With $TEMPER_TEST_TILED_CASES set, they run only part of the table, and with
// $TEMPER_TEST_APPLE_SHAPES, in Apple's shapes.
namespace temper {
namespace {

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (environment("TEMPER_DEVICE").value_or("cpu") == "cpu")
      GTEST_SKIP() << "set TEMPER_DEVICE to cuda, rocm or metal, or run this under tests/emulation/emulate";
  }

  static std::unique_ptr<Backend> open(bool portable = true) {
    return open_device({.device = *environment("TEMPER_DEVICE"),
                        .plain_tiles = environment("TEMPER_TEST_PLAIN_TILES").has_value(),
                        .portable = portable,
                        .apple_shapes = environment("TEMPER_TEST_APPLE_SHAPES").has_value(),
                        .self_check = false});
  }

  static OpCase case_named(const std::string& name) {
    const auto found = std::ranges::find(op_cases(), name, &OpCase::name);
    if (found == op_cases().end()) fail("the table has no {}", name);
    return *found;
  }

  // The cases that multiply on tiles, and the first that launches each other kernel.
  std::vector<OpCase> tiled_cases(Backend& gpu) const {
    std::vector<OpCase> cases;
    std::set<std::string_view> launched;
    for (const OpCase& op_case : op_cases()) {
      bool wanted = false;
      CaseTensors tensors(gpu, *cpu, 0);
      const ops::Op op = op_case.make(tensors);
      gpu.count_only([&] {
        for (const auto& kernel : dynamic_cast<gpu::GpuBackend&>(gpu).kernels_of(op))
          wanted = launched.insert(kernel.function).second || gpu::uses_tiles(kernel) || wanted;
      });
      if (wanted) cases.push_back(op_case);
    }
    return cases;
  }

  void expect_agreement(Backend& gpu) const {
    const std::vector<OpCase> cases = environment("TEMPER_TEST_TILED_CASES") ? tiled_cases(gpu) : op_cases();
    ASSERT_FALSE(cases.empty());
    fmt::print("{} of the table's {} cases\n", cases.size(), op_cases().size());
    prepare_cases(cases, gpu, *cpu);
    for (const OpCase& op_case : cases) {
      std::optional<std::string> difference;
      // After a fault, a GPU is of no more use.
      ASSERT_NO_THROW(difference = check_case(op_case, gpu, *cpu)) << op_case.name;
      EXPECT_EQ(difference, std::nullopt) << op_case.name;
    }
  }

  std::unique_ptr<Backend> cpu = open_cpu();
};

TEST_F(Gpu, AgreesWithTheCpuOnEveryCase) { expect_agreement(*open()); }

TEST_F(Gpu, AgreesWithTheCpuOnEveryCaseWithTheVendorsLibraries) {
  const auto gpu = open(/*portable=*/false);
  if (gpu->details() == open()->details()) GTEST_SKIP() << "there are none";
  expect_agreement(*gpu);
}

// The kernels here are those that kernels_of_table lists. The variables also work on the whole table.
TEST_F(Gpu, EveryShapeOfAttentionGivesTheSameBits) {
  const auto gpu = open();
  for (const std::string name : {"attention/head128_segments", "attention_backward/head128_segments"}) {
    const auto results = [&](const char* shape) {
      const ScopedEnvironment variable("TEMPER_ATTENTION_SHAPE", shape);
      CaseTensors tensors(*gpu, *cpu, 0);
      const ops::Op op = case_named(name).make(tensors);
      gpu->prepare([&] { gpu->run(op); });
      gpu->run(op);
      std::vector<double> values;
      for (const auto& [operand, matrix] : read_operands(*gpu, op))
        values.insert(values.end(), matrix.values.begin(), matrix.values.end());
      return values;
    };
    const std::vector<double> wanted = results("0");
    for (const char* shape : {"1", "2"}) EXPECT_TRUE(results(shape) == wanted) << name << ", shape " << shape;
  }
}

// Rounding by an integer addition would carry these NaNs' bits into the sign, or leave infinity.
TEST_F(Gpu, RoundingKeepsEveryNan) {
  const auto gpu = open();
  const auto is_nan = ::testing::Each(::testing::IsNan());
  for (const uint32_t bits : {0x7fffffffU, 0xffffffffU, 0x7f800001U}) {
    CaseTensors tensors(*gpu, *cpu, 0);
    const auto fill = [&](const Tensor& to) {
      gpu->write(to, std::vector(to.rows * to.cols, std::bit_cast<float>(bits)));
    };
    // The softmax reaches the values' gradient only as a factor of a product.
    const auto backward =
        std::get<ops::AttentionBackward>(case_named("attention_backward/head128_segments").make(tensors));
    const ops::Copy copy{tensors.input(DType::kF32, 2, 16), tensors.output(2, 16)};
    fill(backward.forward.log_sum_exp);
    fill(copy.from);
    const auto run = [&] {
      gpu->run(backward);
      gpu->run(copy);
    };
    gpu->prepare(run);
    run();
    EXPECT_THAT(gpu->read_floats(backward.grad_v), is_nan) << std::hex << bits;
    EXPECT_THAT(gpu->read_floats(copy.to), is_nan) << std::hex << bits;
  }
}

TEST_F(Gpu, EveryShapeOfDecodingAgreesWithTheCpu) {
  const auto gpu = open();
  const std::vector cases{case_named("project/1x1280_q4_k_q6_k_norm"),
                          case_named("project/2x320_nf4_silu_lora")};
  for (const char* shape : {"1", "2"}) {
    const ScopedEnvironment variable("TEMPER_DECODE_SHAPE", shape);
    prepare_cases(cases, *gpu, *cpu);
    for (const OpCase& each : cases)
      EXPECT_EQ(check_case(each, *gpu, *cpu), std::nullopt) << each.name << ", shape " << shape;
  }
}

// The table has the transposed, strided and ragged layouts that a GPU accepts.
TEST_F(Gpu, RejectsMisalignedLayoutsInEveryOperand) {
  const auto gpu = open(/*portable=*/false);
  std::map<std::string_view, int> refusals;
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(*gpu, *cpu, 0);
    ops::Op op = op_case.make(tensors);
    for (const ops::Operand& operand : ops::operands_of(op)) {
      SCOPED_TRACE(op_case.name + ", " + std::string(operand.name));
      Tensor& tensor = *operand.tensor;
      for (int64_t* field : {&tensor.offset, &tensor.stride}) {
        if (field == &tensor.stride && is_quantized(tensor.type)) continue;  // its rows have no gaps
        *field += 4;
        EXPECT_THAT(error_of([&] { gpu->run(op); }),
                    AllOf(HasSubstr("multiples of 16 bytes"), HasSubstr(std::string(operand.name))));
        *field -= 4;
        ++refusals[ops::name_of(op)];
      }
    }
  }
  EXPECT_EQ(refusals.size(), std::variant_size_v<ops::Op>);
}

TEST_F(Gpu, ASecondOpeningCompilesNothing) {
  if (environment("TEMPER_DEVICE")->starts_with("metal"))
    GTEST_SKIP() << "macOS caches Metal's kernels itself";
  const TemporaryFolder cache;
  const ScopedEnvironment variable("TEMPER_CACHE", cache.path());
  const auto open_and_list_cache = [&] {
    EXPECT_EQ(check_case(op_cases().front(), *open(), *cpu), std::nullopt);
    std::map<Path, std::filesystem::file_time_type> written;
    for (const auto& entry : std::filesystem::directory_iterator(cache.path() / "kernels"))
      written[entry.path()] = entry.last_write_time();
    return written;
  };
  const auto first = open_and_list_cache();
  EXPECT_FALSE(first.empty());
  EXPECT_TRUE(open_and_list_cache() == first);
}

}  // namespace
}  // namespace temper
