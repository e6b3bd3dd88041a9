#include <regex>

#include "infer/text/generator.h"
#include "train/small_model.h"

namespace temper {
namespace {

using ::testing::Not;

// Planning takes no memory, so these tests use the real thing.
const DecoderConfig kLlama8B{.vocabulary = 128256,
                             .width = 4096,
                             .mlp_width = 14336,
                             .layers = 32,
                             .heads = 32,
                             .kv_heads = 8,
                             .head_size = 128,
                             .context = 131072,
                             .norm_epsilon = 1e-5F};

class Planner : public ::testing::Test {
 protected:
  Planner() {
    gpu.library = true;
    // Measuring reads no values.
    model.adapter = Adapter{.rank = 16, .alpha = 16};
    for (const Module& module : all_modules(kLlama8B)) {
      if (module.kind != ModuleKind::kProjection) continue;
      model.adapter->tensors[adapter_key(module.name, 'A')] = {DType::kF32, {16, module.in}};
      model.adapter->tensors[adapter_key(module.name, 'B')] = {DType::kF32, {module.out, 16}};
    }
  }

  Plan plan(int64_t rows, int64_t length, double gib, PlanOptions options = {}) {
    options.memory_limit = static_cast<int64_t>(gib * kGiB);
    const Plan made = plan_sft(gpu, model, {Task::kTrain, length, length, rows, rows * length}, options);
    EXPECT_LE(made.memory.on_device(), options.memory_limit);
    return made;
  }

  PretendGpu gpu{DType::kBF16};
  ModelSpec model{kLlama8B, random_weights(1)};
};

TEST_F(Planner, GivesUpWhatCostsLeastFirst) {
  const Plan roomy = plan(4, 2048, 44);
  EXPECT_EQ(roomy.micro_batch_tokens, 8192);
  EXPECT_EQ(roomy.recomputed_layers, 0);
  EXPECT_NEAR(static_cast<double>(roomy.memory.of(MemoryUse::kWeights)), 2 * 8.03e9, 0.3e9);
  EXPECT_EQ(roomy.memory.host, 0);

  const Plan halved = plan(4, 2048, 32);
  EXPECT_EQ(halved.micro_batch_tokens, 4096);
  EXPECT_EQ(halved.recomputed_layers, 0);

  const Plan partial = plan(1, 2048, 19);
  EXPECT_GT(partial.recomputed_layers, 0);
  EXPECT_LT(partial.recomputed_layers, 24);
  EXPECT_EQ(gpu.allocation_count(), 0);
}

TEST_F(Planner, FitsQloraInLittleMemory) {
  const Plan small = plan(1, 2048, 6.2, {.quantize = DType::kNF4});
  EXPECT_TRUE(small.placement.embedding_on_host);
  EXPECT_EQ(small.placement.streamed_layers, 0);
  const Plan long_rows = plan(1, 8192, 7.5, {.quantize = DType::kNF4});
  EXPECT_TRUE(long_rows.offload_inputs);
  EXPECT_EQ(long_rows.placement.streamed_layers, 0);
  EXPECT_NEAR(static_cast<double>(long_rows.memory.host), 2.0 * kGiB, 0.1 * kGiB);
}

TEST_F(Planner, StreamsNoMoreLayersThanItMust) {
  const Plan tight = plan(1, 512, 14);
  EXPECT_GT(tight.placement.streamed_layers, 0);
  EXPECT_GT(tight.memory.on_device(), 13.5 * kGiB);
  EXPECT_GT(plan(1, 512, 13).placement.streamed_layers, tight.placement.streamed_layers);
}

TEST_F(Planner, MovesNothingToTheHostOnUnifiedMemory) {
  gpu.device.integrated = true;
  EXPECT_EQ(plan(1, 2048, 16.5).memory.host, 0);
  EXPECT_THAT(error_of([&] { plan(1, 2048, 14); }), HasSubstr("it would fit with --quantize nf4"));
  EXPECT_THAT(error_of([&] { plan(1, 8192, 7.5, {.quantize = DType::kNF4}); }),
              HasSubstr("--max-length 4096"));
}

TEST_F(Planner, DecodesInsideTheProductsOnlyForFewRowsOrAsALastResort) {
  gpu.library = false;
  gpu.device.integrated = true;
  EXPECT_FALSE(plan(1, 256, 80, {.quantize = DType::kNF4}).placement.decode_ahead);
  const Plan tight = plan(1, 2048, 6.2, {.quantize = DType::kNF4});
  EXPECT_TRUE(tight.placement.decode_ahead);
  const double less = static_cast<double>(tight.memory.on_device()) / kGiB - 0.1;
  EXPECT_FALSE(plan(1, 2048, less, {.quantize = DType::kNF4}).placement.decode_ahead);
}

TEST_F(Planner, ARefusalNamesWhatWouldFit) {
  EXPECT_THAT(error_of([&] { plan(1, 2048, 19, {.recompute = false}); }), HasSubstr("with --recompute auto"));
  EXPECT_THAT(error_of([&] { plan(4, 2048, 24, {.micro_batch_tokens = 8192, .recompute = false}); }),
              HasSubstr("with --micro-batch-tokens 2048"));
  EXPECT_THAT(error_of([&] { plan(4, 2048, 80, {.micro_batch_tokens = 100}); }), HasSubstr("longest row"));

  gpu.device.integrated = true;
  const std::string refusal = error_of([&] { plan(1, 2048, 1); });
  std::smatch limit;
  ASSERT_TRUE(std::regex_search(refusal, limit, std::regex("with --memory-limit ([0-9]+)MiB$"))) << refusal;
  EXPECT_THAT(refusal, Not(HasSubstr("--quantize")));
  plan(1, 2048, std::stod(limit[1]) / 1024);
  gpu.memory = kGiB;
  EXPECT_THAT(error_of([&] { plan(1, 2048, 80); }), HasSubstr("no option makes this model fit"));
  model.adapter->parameters = {"experts.down_proj"};
  EXPECT_THAT(error_of([&] { plan(1, 2048, 80); }), HasSubstr("try a lower --rank"));
}

TEST_F(Planner, AdviceToShortenRowsShortensTheMicroBatchToo) {
  gpu.device.integrated = true;
  for (const int64_t tokens : {16384, 32768}) {
    EXPECT_THAT(error_of([&] { plan(2, 16384, 7.5, {.micro_batch_tokens = tokens}); }),
                HasSubstr("with --micro-batch-tokens 4096 --quantize nf4 --max-length 4096,"));
  }
  plan(2, 4096, 7.5, {.micro_batch_tokens = 4096, .quantize = DType::kNF4});
}

TEST_F(Planner, TheCpuStreamsOnlyFromFiles) {
  const auto cpu = open_device({.device = "cpu"});
  const auto plan_on_cpu = [&](const PlanOptions& options) {
    return plan_sft(*cpu, model, {Task::kTrain, 64, 64, 1, 64}, options);
  };
  EXPECT_THAT(error_of([&] { plan_on_cpu({.memory_limit = 3 * kGiB}); }), HasSubstr("needs at least 15."));
  model.weights_are_mapped = true;
  EXPECT_GT(plan_on_cpu({.memory_limit = 3 * kGiB}).placement.streamed_layers, 24);
  EXPECT_THAT(error_of([&] { plan_on_cpu({.recompute = false, .memory_limit = 3 * kGiB}); }),
              HasSubstr("with --recompute auto"));
}

TEST_F(Planner, ReplaysOnlyWhatIsBoundByLaunches) {
  gpu.replays = true;
  EXPECT_TRUE(plan(1, 128, 80).replay);
  EXPECT_FALSE(plan(1, 2048, 80).replay);
}

// The backend counts what it really allocates.
TEST(Plan, IsWhatARunTakesUnderEveryLimit) {
  if (open_test_device()->info().is_cpu) GTEST_SKIP() << "the CPU's peak is that of the whole process";
  const std::vector<Example> examples = random_examples({60, 33});
  const Rows rows = rows_of(examples);
  const auto run_within = [&](std::optional<int64_t> limit) {
    const auto backend = open_test_device();
    const ModelSpec spec = random_spec(small_config());
    const Plan plan = plan_sft(*backend, spec, workload_of(rows, Task::kTrain), {.memory_limit = limit});
    const auto model = load_model(*backend, spec, plan, Task::kTrain);
    SftTrainer(*model, plan).step(rows, 1e-3);
    EXPECT_NEAR(static_cast<double>(backend->peak_bytes()) / static_cast<double>(plan.memory.on_device()), 1,
                0.01);
    return plan;
  };
  Plan plan = run_within(std::nullopt);
  while (plan.recomputed_layers < 5)
    plan = run_within(plan.memory.on_device() - (plan.recomputed_layers == 0 ? 200 : 20) * kKiB);
  if (open_test_device()->info().integrated) return;
  while (plan.placement.streamed_layers == 0) plan = run_within(plan.memory.on_device() - 1);
  EXPECT_TRUE(plan.offload_inputs);
}

TEST(Plan, GenerationShortensThePromptsPiecesBeforeItStreams) {
  PretendGpu gpu;
  const auto plan_within = [&](std::optional<int64_t> limit) {
    return Generator(gpu, random_spec(small_config(32)), nullptr,
                     {.context = 4000, .plan = {.memory_limit = limit}})
        .plan;
  };
  const Plan tight = plan_within(plan_within(std::nullopt).memory.on_device() - 200 * kKiB);
  EXPECT_EQ(tight.placement.streamed_layers, 0);
  EXPECT_EQ(tight.micro_batch_tokens, 128);
}

TEST(Plan, GenerationStreamsAModelThatExceedsTheDevice) {
  PretendGpu gpu;
  const Generator whole(gpu, random_spec(small_config(8)), nullptr, {.context = 16});
  const int64_t limit = whole.plan.memory.on_device() - whole.plan.memory.of(MemoryUse::kWeights) / 3;
  const Generator streamed(gpu, random_spec(small_config(8)), nullptr,
                           {.context = 16, .plan = {.memory_limit = limit}});
  EXPECT_GT(streamed.plan.placement.streamed_layers, 0);
  EXPECT_LE(streamed.plan.memory.on_device(), limit);
}

}  // namespace
}  // namespace temper
