#include "infer/prompts.h"
#include "infer/served.h"
#include "infer/text/generator.h"
#include "models/stored_family.h"
#include "train/small_model.h"

namespace temper {
namespace {

TEST(HostExperts, ComeBeforeStreamingAndChangeNoAnswer) {
  const auto backend = open_test_device();
  if (!backend->can_read_host() || backend->info().integrated)
    GTEST_SKIP() << "needs a GPU with its own memory, which can read the host's";
  const auto load = [&](std::optional<int64_t> limit) {
    return Generator(*backend, random_spec(sparse_config()), nullptr,
                     {.context = 32, .plan = {.memory_limit = limit}});
  };
  GenerationRequest request = greedy(some_tokens(20), 3, 0);
  request.logprobs = 1;
  const auto expect_same = [&](const Generator& generator, const GenerationEvent& wanted) {
    const GenerationEvent reply = generate_reply(*generator.engine, request);
    EXPECT_EQ(reply.ids, wanted.ids);
    EXPECT_EQ(reply.logprobs.back().chosen.logprob, wanted.logprobs.back().chosen.logprob);
  };
  const Generator whole = load({});
  EXPECT_EQ(whole.plan.placement.host_expert_layers, 0);
  const GenerationEvent wanted = generate_reply(*whole.engine, request);

  const int64_t limit = whole.plan.memory.on_device() - whole.plan.memory.of(MemoryUse::kWeights) / 3;
  const Generator tight = load(limit);
  EXPECT_LE(tight.plan.memory.on_device(), limit);
  EXPECT_EQ(tight.plan.placement.host_expert_layers, 2);
  EXPECT_EQ(tight.plan.placement.streamed_layers, 0);
  expect_same(tight, wanted);

  Generator least = load(limit);
  while (least.plan.placement.streamed_layers == 0) {
    const int64_t less = least.plan.memory.on_device() - 1;
    least.engine.reset();
    least = load(less);
  }
  EXPECT_EQ(least.plan.placement.host_expert_layers, least.plan.layers);
  expect_same(least, wanted);
}

}  // namespace
}  // namespace temper
