// The real drivers and the planner on whole machines. Each suite runs under `emulate` as the machine of its
// name.

#include <cstdlib>
#include <set>

#include "backend/devices/devices.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/gpu_backend.h"
#include "base/integers.h"
#include "support/open_gpu.h"
#include "support/support.h"
#include "train/objectives/sft.h"

namespace temper {
namespace {

using ::testing::Each;
using ::testing::Not;

std::string messages_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

std::unique_ptr<Backend> open_named(const std::string& device) {
  return open_device({.device = device, .threads = 1});
}

// Llama 3.2 1B, whose weights take 2.3 GiB. Planning reads none.
ModelSpec llama_1b() {
  const DecoderConfig config{.vocabulary = 128256,
                             .width = 2048,
                             .mlp_width = 8192,
                             .layers = 16,
                             .heads = 32,
                             .kv_heads = 8,
                             .head_size = 64,
                             .context = 131072,
                             .norm_epsilon = 1e-5F,
                             .tied_embeddings = true};
  return {config, random_weights(1), new_adapter(config, 1, 1, 1)};
}

Plan plan_of_four_rows(Backend& backend, const PlanOptions& options = {}) {
  return plan_sft(backend, llama_1b(), {Task::kTrain, 1024, 1024, 4, 4096}, options);
}

TEST(sandboxed_mac, HasItsGpuThoughMetalListsNone) {
  const auto backend = open_named("metal");
  EXPECT_EQ(backend->info().name, "Apple M5 Max");
  EXPECT_THAT(backend->details(), AllOf(HasSubstr("40 compute units"), HasSubstr("matrix tiles")));
}

TEST(busy_mac, TakesTheFastestPlanThatFitsWhatIsFree) {
  const auto backend = open_named("metal");
  EXPECT_EQ(backend->available_bytes(), 10923 * kMiB);
  EXPECT_EQ(backend->free_bytes(), 3 * kGiB);
  Plan busy;
  EXPECT_EQ(messages_of([&] { busy = plan_of_four_rows(*backend); }), "");
  EXPECT_LT(busy.memory.on_device(), 3 * kGiB);

  const ScopedEnvironment idle("TEMPER_EMULATED_HOST_AVAILABLE", std::to_string(14 * kGiB));
  EXPECT_GT(plan_of_four_rows(*backend).memory.on_device(), 5 * kGiB);
  EXPECT_EQ(describe(busy), describe(plan_of_four_rows(*backend, {.memory_limit = 3 * kGiB / 100 * 95})));
}

TEST(busy_mac, TakesTheSmallestPlanAndWarnsWhereNoneFitsWhatIsFree) {
  const ScopedEnvironment busier("TEMPER_EMULATED_HOST_AVAILABLE", std::to_string(kGiB));
  const auto backend = open_named("metal");
  Plan plan;
  EXPECT_THAT(messages_of([&] { plan = plan_of_four_rows(*backend); }),
              AllOf(HasSubstr("warning: "), HasSubstr("close other programs")));
  EXPECT_EQ(plan.micro_batch_tokens, 1024);
  EXPECT_EQ(plan.recomputed_layers, 16);
  EXPECT_THAT(error_of([&] { plan_of_four_rows(*backend, {.memory_limit = 2 * kGiB}); }),
              HasSubstr("--memory-limit allows 2.00 GiB"));
}

TEST(strix_halo, HasNoMoreFreeThanInAll) {
  std::unique_ptr<Backend> backend;
  EXPECT_THAT(messages_of([&] { backend = open_named("rocm"); }), Not(HasSubstr("warning")));
  EXPECT_EQ(backend->info().memory_bytes, 62 * kGiB);
  EXPECT_EQ(backend->available_bytes(), 62 * kGiB);
  Tensor held = backend->allocate(DType::kF32, 512, 512);
  EXPECT_EQ(backend->available_bytes(), 62 * kGiB - kMiB);
  held = {};
  EXPECT_EQ(backend->available_bytes(), 62 * kGiB);
}

TEST(strix_halo, PrefersAContainersLimitAndIsNotHeldToIt) {
  const ScopedEnvironment limit("TEMPER_EMULATED_CONTAINER_MEMORY", std::to_string(2 * kGiB));
  const auto backend = open_named("rocm");
  EXPECT_EQ(backend->available_bytes(), 62 * kGiB);
  EXPECT_EQ(backend->free_bytes(), 2 * kGiB);
}

TEST(strix_halo, UsesWhatWasSetAsideHoweverLittleTheHostHas) {
  const ScopedEnvironment set_aside("TEMPER_EMULATED_VRAM", std::to_string(62 * kGiB));
  const ScopedEnvironment busy("TEMPER_EMULATED_HOST_AVAILABLE", std::to_string(kGiB));
  EXPECT_EQ(open_named("rocm")->free_bytes(), 62 * kGiB);
}

TEST(strix_halo_old_kernel, IsHeldToTheHostsMemoryAndToldToUpdate) {
  std::unique_ptr<Backend> backend;
  EXPECT_THAT(messages_of([&] { backend = open_named("rocm"); }),
              AllOf(HasSubstr("warning: ROCm gives this GPU 15.5 GiB"), HasSubstr("96.0 GiB"),
                    HasSubstr("update Linux")));
  EXPECT_EQ(backend->available_bytes(), 10 * kGiB);
}

TEST(mi300_partitions, EightRanksShareNoDevice) {
  const std::vector<BackendSurvey> backends = survey_backends("rocm");
  std::set<std::string> identities;
  for (int place = 0; place < 8; ++place)
    identities.insert(identity_of_device(device_for_process(backends, "rocm", place)));
  EXPECT_EQ(identities.size(), 8U);
  EXPECT_EQ(identity_of_device("rocm:5"), "ffff:00:00.5");
}

TEST(dgx_spark, CountsThePageCacheAsFree) {
  const auto backend = open_named("cuda");
  EXPECT_TRUE(backend->info().integrated);
  EXPECT_EQ(backend->available_bytes(), 110 * kGiB);
  EXPECT_EQ(plan_of_four_rows(*backend).recomputed_layers, 0);
}

// Through a buffer on the host of `bytes`, and back by way of one that is small.
void expect_round_trip(Backend& backend, int64_t bytes) {
  const Tensor small = backend.allocate_on_host(DType::kF32, 1, 1024);
  const Tensor row = backend.allocate_on_host(DType::kF32, bytes / 4096, 1024).slice_rows(7, 1);
  const Tensor first = backend.allocate(DType::kF32, 1, 1024);
  const Tensor second = backend.allocate(DType::kF32, 1, 1024);
  backend.write(first, std::vector<float>(1024, 3));
  for (const auto& [from, to] : {std::pair{first, row}, {row, second}, {second, small}}) {
    backend.start_transfer(from, to);
    backend.finish_transfers();
  }
  EXPECT_THAT(backend.read_floats(small), Each(3));
}

TEST(wsl_nvidia, KeepsWhatExceedsThePinnedCapInPageableMemory) {
  const ScopedEnvironment cap("TEMPER_EMULATED_MAX_PINNED", std::to_string(8 * kMiB));
  const auto backend = gpu::open_gpu(gpu::cuda::open(0));
  // The first would fit under the cap, and leave staging no room.
  const std::string messages = messages_of([&] {
    expect_round_trip(*backend, 4 * kMiB);
    expect_round_trip(*backend, 16 * kMiB);
  });
  EXPECT_EQ(
      messages,
      "warning: WSL allows little pinned memory, so what stays on the host reaches the GPU more slowly\n");
}

TEST(wsl_nvidia, ACapOutsideWslAlsoLeadsToPageableMemory) {
  const ScopedEnvironment cap("TEMPER_EMULATED_MAX_PINNED", std::to_string(8 * kMiB));
  const ScopedEnvironment plain_linux("TEMPER_EMULATED_WSL", std::nullopt);
  const auto backend = gpu::open_gpu(gpu::cuda::open(0));
  EXPECT_THAT(messages_of([&] { expect_round_trip(*backend, 16 * kMiB); }),
              HasSubstr("warning: CUDA cannot pin 16.0"));
}

TEST(wsl_nvidia, SaysNothingOfAmd) {
  EXPECT_THAT(messages_of([] { open_named("auto"); }),
              AllOf(HasSubstr("Device: cuda:0"), Not(HasSubstr("WSL"))));
}

TEST(wsl_amd, TellsRocmToLookForTheGpu) {
  EXPECT_EQ(open_named("rocm")->info().name, "Emulated AMD GPU (gfx1100)");
}

// The runtime looks once in a process.
TEST(wsl_amd, WarnsWithBothVendorsAdviceWhenItTakesTheCpu) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const ScopedEnvironment hidden("HSA_ENABLE_DXG_DETECTION", "0");
  const ScopedEnvironment no_real_gpu("CUDA_VISIBLE_DEVICES", "-1");
  const auto open_and_exit = [](const char* device) {
    std::exit(open_named(device)->info().id == "cpu" ? 0 : 1);
  };
  EXPECT_EXIT(open_and_exit("auto"), ::testing::ExitedWithCode(0),
              "warning: cuda: [^\n]*driver in Windows[^\n]*\nwarning: rocm: "
              "[^\n]*librocdxg[^\n]*HSA_ENABLE_DXG_DETECTION[^\n]*\nDevice: cpu");
  EXPECT_EXIT(open_and_exit("cpu"), ::testing::ExitedWithCode(0), "^Device: cpu");
}

}  // namespace
}  // namespace temper
