#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "emulation/core/launch.h"
#include "emulation/core/memory.h"
#include "emulation/core/module.h"
#include "support/support.h"

// The emulator must expose faults that a GPU would often hide. Each kernel here is right for a `mistake` of
// 0.
namespace temper::emulator {
namespace {

using ::testing::Each;
using ::testing::Not;

constexpr const char* kKernels = R"(
using namespace temper::emulator;
#define KERNEL(name) \
  __global__ void name(int mistake, float* data) { \
    __shared__ float shared[128]; \
    name##_body(mistake, data + position().group[0] * 128, shared, position().index); \
  }
#define BODY(name) static void name##_body(int mistake, float* data, float* shared, unsigned i)

// Each thread reads what one of another wave wrote, twice over. All get 3.
BODY(exchange) {
  shared[i] = 1;
  if (mistake != 1) group_barrier();
  const float first = shared[i ^ 64];
  if (mistake != 2) group_barrier();
  shared[i] = 2;
  group_barrier();
  data[i] = first + shared[i ^ 64];
}
KERNEL(exchange)

// Only thread `mistake` writes, and there is no barrier.
BODY(broadcast) {
  if (i == unsigned(mistake)) shared[0] = 3;
  data[i] = shared[0];
}
KERNEL(broadcast)

// Copies the data, which is all 1, in two batches. All get 3.
BODY(copy) {
  if (i < 16) start_copy(shared + 4 * i, data + 4 * i, 16, 16);
  close_batch();
  if (i < 16) start_copy(shared + 64 + 4 * i, data + 64 + 4 * i, 16, 16);
  if (mistake != 1) close_batch();
  if (mistake != 2) wait_for_batches(mistake == 3 ? 1 : 0);
  group_barrier();
  data[i] = 3 * shared[i];
}
KERNEL(copy)

static void sync() { group_barrier(); }
BODY(diverge) {
  if (mistake == 1 && i == 70) return;
  if (mistake == 2 && i >= 64) return;
  if (mistake == 3 && i == 70) shuffle(0, 0);
  if (mistake == 4 && i >= 64) {
    sync();
  } else {
    sync();
  }
  if (mistake == 5 && i % 2 == 0) {
    shuffle(0, 0);
  } else {
    shuffle(0, 0);
  }
  data[i] = 3;
}
KERNEL(diverge)

// All get 3: the mean over the wave.
BODY(reduce) {
  unsigned sum = 3;
  for (int mask = mistake == 1 ? 16 : position().wave_lanes / 2; mask > 0; mask /= 2)
    sum += shuffle(sum, position().lane ^ mask);
  data[i] = float(sum) / position().wave_lanes;
}
KERNEL(reduce)

struct alignas(16) Four { float value[4]; };
BODY(stray) {
  shared[mistake == 1 ? i + 1 : i] = 3;
  group_barrier();
  const Four four = *reinterpret_cast<const Four*>(shared + (mistake == 2 ? 2 : 4));
  data[mistake == 3 ? i + 1 : i] = four.value[i % 4];
}
KERNEL(stray)
)";

class Planted : public ::testing::Test {
 protected:
  // Runs groups of 128 threads over data that is all 1, and keeps the data or the fault.
  void run(const std::string& kernel, int mistake, unsigned wave = 32, unsigned groups = 2) {
    static const Module module(compile(rewrite_kernel_syntax(kKernels), {"emulation/core/device.h"}).data());
    const GuardedBytes buffer(sizeof(float) * 128 * groups);
    auto* values = reinterpret_cast<float*>(buffer.data());
    std::fill_n(values, 128 * groups, 1);
    const std::array<void*, 2> arguments{&mistake, static_cast<void*>(&values)};
    const auto found =
        launch(*module.entry_point(kernel), {{groups, 1, 1}, 128, wave, 512}, arguments.data());
    fault = found ? found->line : "";
    data.assign(values, values + 128 * groups);
  }

  std::vector<float> data;
  std::string fault;
};

TEST_F(Planted, RightKernelsPassAtBothWidths) {
  for (const char* kernel : {"exchange", "copy", "diverge", "reduce", "stray"}) {
    for (const unsigned wave : {32, 64}) {
      run(kernel, 0, wave, 9);
      EXPECT_EQ(fault, "");
      EXPECT_THAT(data, Each(3)) << kernel << " at " << wave;
    }
  }
}

TEST_F(Planted, AMissingBarrierOfEitherKindGivesWrongNumbers) {
  for (const unsigned wave : {32, 64}) {
    run("exchange", 1, wave);
    EXPECT_TRUE(std::ranges::any_of(data, [](float x) { return std::isnan(x); })) << "read after write";
    run("exchange", 2, wave);
    EXPECT_THAT(data, ::testing::Contains(4)) << "write after read";
  }
}

TEST_F(Planted, NoThreadAlwaysRunsFirst) {
  for (const int writer : {0, 31, 96, 127}) {
    run("broadcast", writer);
    EXPECT_THAT(data, Not(Each(3))) << "two groups, writer " << writer;
    run("broadcast", writer, 32, 1);
    std::vector<float> both = data;
    run("broadcast", writer, 32, 1);
    both.insert(both.end(), data.begin(), data.end());
    EXPECT_THAT(both, Not(Each(3))) << "two launches, writer " << writer;
  }
}

TEST_F(Planted, ACopyLandsOnlyWhenWaitedFor) {
  for (const int mistake : {1, 2, 3}) {
    run("copy", mistake);
    EXPECT_EQ(std::isnan(data[0]), mistake == 2) << mistake;
    EXPECT_TRUE(std::isnan(data[64])) << mistake;
  }
}

TEST_F(Planted, DivergenceIsReported) {
  const std::array expected{"kernel's end", "kernel's end", "a wave operation", "a barrier, but thread",
                            "a wave operation, but thread"};
  for (int mistake = 1; mistake <= 5; ++mistake) {
    run("diverge", mistake);
    EXPECT_THAT(fault, AllOf(HasSubstr("diverge: thread"), HasSubstr(expected.at(mistake - 1)))) << mistake;
    EXPECT_EQ(fault.ends_with("a different one"), mistake >= 4) << fault;
  }
}

TEST_F(Planted, Assuming32LanesFailsOn64) {
  run("reduce", 1, 32);
  EXPECT_THAT(data, Each(3));
  run("reduce", 1, 64);
  EXPECT_THAT(data, Each(1.5));
}

TEST_F(Planted, StrayAccessesAreReported) {
  run("stray", 1);
  EXPECT_THAT(fault, AllOf(HasSubstr("stray: thread 127"), HasSubstr("goes outside")));
  run("stray", 2);
  EXPECT_THAT(fault, HasSubstr("misaligned"));
  run("stray", 3);
  EXPECT_THAT(fault, HasSubstr("thread 127 of group (1, 0, 0) goes outside"));
}

}  // namespace
}  // namespace temper::emulator
