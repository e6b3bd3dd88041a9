// What the table of cases leaves out of the ways that a vendor's library is called. These need an NVIDIA GPU,
// or the emulator with $TEMPER_EMULATED_LIBRARIES set.

#include "backend/check/attention.h"
#include "backend/check/operand_values.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "support/support.h"

namespace temper {
namespace {

class VendorsLibrary : public ::testing::Test {
 protected:
  void SetUp() override {
    if (environment("TEMPER_DEVICE") != "cuda") GTEST_SKIP() << "set TEMPER_DEVICE to cuda";
    gpu = open_device({.device = "cuda", .self_check = false});
    if (gpu->details().find("cuDNN") == std::string::npos) GTEST_SKIP() << "there is no cuDNN";
  }

  std::unique_ptr<Backend> cpu = open_cpu();
  std::unique_ptr<Backend> gpu;
};

TEST_F(VendorsLibrary, AttentionAgreesWithTheCpuInEveryForm) {
  // Beyond 256 tokens in a segment, cuDNN's backward pass would not give the same bits twice.
  std::vector<int32_t> many(60, 3);
  many.resize(100, 0);
  std::vector<OpCase> table;
  for (const bool backward : {false, true}) {
    const auto add = [&](const std::string& name, cases::AttentionCase each) {
      each.backward = backward;
      table.push_back(cases::named_case(name + (backward ? " backward" : ""), each));
    };
    add("full", {{256, 256}, 4, 2, 64, 256});
    add("full and ungrouped", {{128, 128, 128}, 3, 3, 128, 128});
    add("full at an odd length", {{70, 70}, 2, 1, 64, 70});
    add("ungrouped", {{1, 200, 0}, 3, 3, 80, 200});
    add("in halves", {{150, 33}, 6, 2, 128, 8192});
    add("many segments", {many, 9, 3, 64, 2048});
    add("full with a window",
        {.segments = {256, 256}, .heads = 2, .kv_heads = 1, .head_size = 128, .longest = 256, .window = 40});
    add("with a window", {.segments = {33, 1, 200, 0},
                          .heads = 2,
                          .kv_heads = 2,
                          .head_size = 64,
                          .longest = 256,
                          .window = 128});
    add("one token", {{1}, 2, 1, 32, 1});
    const auto add_unmasked = [&](const std::string& name, cases::AttentionCase each) {
      each.causal = false;
      add(name + " without a mask", each);
    };
    add_unmasked("one segment", {{203}, 3, 3, 128, 9000});
    add_unmasked("one grouped segment", {{256}, 4, 2, 64, 9000});
    add_unmasked("one short segment", {{77}, 3, 3, 128, 512});
    add_unmasked("full", {{128, 128}, 3, 3, 128, 128});
    add_unmasked("packed", {{1, 200, 33, 0}, 4, 2, 64, 200});
  }
  prepare_cases(table, *gpu, *cpu);
  // The workspace is full of what is NaN in any type, as a step may leave it.
  const std::vector<int32_t> rubbish(4 * kMiB, -1);
  gpu->reserve(4 * std::ssize(rubbish));
  for (const OpCase& each : table) {
    gpu->write(gpu->scratch(DType::kI32, 1, std::ssize(rubbish)), rubbish);
    EXPECT_EQ(check_case(each, *gpu, *cpu), std::nullopt) << each.name;
  }
}

TEST_F(VendorsLibrary, AttentionWithoutAMaskTakesALengthThatNoDryRunHad) {
  const auto op_of = [&](int32_t tokens, CaseTensors& tensors) {
    return cases::AttentionCase{{tokens}, 2, 2, 128, 9000, false, 0, /*causal=*/false}.make(tensors);
  };
  CaseTensors first(*gpu, *cpu, 0), second(*gpu, *cpu, 1);
  const ops::Op prepared = op_of(300, first);
  gpu->prepare([&] { gpu->run(prepared); });
  EXPECT_EQ(compare_op(op_of(203, second), *gpu, *cpu), std::nullopt);
}

}  // namespace
}  // namespace temper
