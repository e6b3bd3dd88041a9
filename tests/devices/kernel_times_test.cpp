#include "jobs/kernel_times.h"

#include <map>

#include "backend/cpu/cpu_backend.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

TEST(KernelTimes, SizesFollowTheDevicesSpeedAndMemory) {
  const Limits m1{.bytes_per_second = 60e9, .operations_per_second = 2e12};
  const TrialSizes full = trial_sizes(m1, 5 * kGiB);
  EXPECT_EQ(full.width, 4096);
  EXPECT_EQ(full.tokens, 2048);
  EXPECT_EQ(full.streamed_bytes, 256 * kMiB);

  const TrialSizes crowded = trial_sizes(m1, 200 * kMiB);
  EXPECT_EQ(crowded.width, 2048);
  EXPECT_EQ(crowded.streamed_bytes, 100 * kMiB);
  EXPECT_EQ(trial_sizes({.bytes_per_second = 1e10, .operations_per_second = 1e11}, 5 * kGiB).width, 1024);
  const TrialSizes emulated = trial_sizes({.bytes_per_second = 1e7, .operations_per_second = 1e7}, 5 * kGiB);
  EXPECT_EQ(emulated.width, 256);
  EXPECT_LT(emulated.streamed_bytes, kMiB);
}

TEST(KernelTimes, EachCallCountsTheWorkOfItsSizes) {
  const auto cpu = open_cpu();
  std::map<std::string, KernelTime> calls;
  for (const KernelTrial& trial : kernel_trials(*cpu, {.width = 256, .tokens = 8, .streamed_bytes = kMiB}))
    calls[trial.name] = beside_limits({trial.run()}, {1, 1}).at(0);
  for (const char* product : {"nt bf16", "nn bf16", "tn f32", "nt nf4", "nn nf4"})
    EXPECT_EQ(calls.at(fmt::format("matmul {}", product)).operations, 2 * 8 * 256 * 256) << product;
  const int pairs = 8 * 9 / 2;
  EXPECT_EQ(calls.at("attention").operations, 2 * 2 * pairs * 256);
  EXPECT_EQ(calls.at("attention_backward").operations, 5 * 2 * pairs * 256);
  EXPECT_EQ(calls.at("project bf16 1 row").bytes, 2 * 896 * 256 + 4 * (256 + 896));
  EXPECT_EQ(calls.at("project q4_k 4 rows").bytes, 144 * 896 + 4 * 4 * (256 + 896));
  EXPECT_EQ(calls.at("cached_attention").operations, 2 * 2 * 16 * 256);
  EXPECT_EQ(calls.at("swiglu").bytes, 3 * 4 * 8 * 896);
  EXPECT_EQ(calls.at("launch").bytes, 2 * 4 * 8);
}

TEST(KernelTimes, TheLimitIsTheTighterOfBandwidthAndTheBestRateSeen) {
  const std::vector<KernelTime> kernels =
      beside_limits({{.name = "matmul nt", .calls = 2, .seconds = 4, .operations = 800, .bytes = 10},
                     {.calls = 1, .seconds = 8, .operations = 400, .bytes = 10},
                     {.calls = 1, .seconds = 9, .operations = 400, .bytes = 30}},
                    {.bytes_per_second = 10, .operations_per_second = 100});
  EXPECT_EQ(kernels.at(0).seconds, 2);
  EXPECT_EQ(kernels.at(0).limit_seconds, 2);
  EXPECT_EQ(kernels.at(1).limit_seconds, 2);
  EXPECT_EQ(kernels.at(2).limit_seconds, 3);
}

}  // namespace
}  // namespace temper
