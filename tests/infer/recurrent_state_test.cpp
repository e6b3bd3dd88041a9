// Models whose cache cannot simply be rewound: with recurrent state, with windows that keep only their last
// keys, with both, and with windows whose keys later layers share.

#include "infer/mixed_model.h"
#include "infer/served.h"
#include "infer/text/cached_passes.h"
#include "infer/text/generator.h"

namespace temper {
namespace {

Ids joined(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class MixedLayers : public ::testing::TestWithParam<Mixer> {
 protected:
  static constexpr EngineLimits kRoomy{
      .context = 256, .cache_tokens = 1024, .streams = 2, .chunk = 40, .snapshots = 3};

  static std::unique_ptr<Backend> cpu() { return open_device({.device = "cpu", .self_check = false}); }

  // Compares the last step with training's pass, which knows no cache.
  void expect_plain(MixedModel& plain, const GenerationRequest& request, const GenerationEvent& reply) const {
    TokenBatch batch;
    batch.add_sequence(joined(request.prompt, {reply.ids.begin(), reply.ids.end() - 1}));
    batch.outputs = {static_cast<int32_t>(batch.size() - 1)};
    plain.model->allow_positions(batch.size());
    plain.model->use_adapter(request.adapter);
    std::vector<float> logprobs(kTinyVocabulary);
    for (const TokenLogprob& each : reply.logprobs.back().top) logprobs[each.id] = each.logprob;
    EXPECT_LT(relative_error(centred(logprobs), centred(read_logits(*plain.model, batch))),
              tested.backend->info().is_cpu ? 1e-5 : 0.06);
  }

  static GenerationRequest request_for(const Ids& prompt, int64_t tokens) {
    GenerationRequest request = greedy(prompt, tokens);
    request.logprobs = kTinyVocabulary;
    return request;
  }

  GenerationEvent checked_reply(Engine& engine, const Ids& prompt, int64_t tokens) {
    GenerationEvent reply = generate_reply(engine, request_for(prompt, tokens));
    expect_plain(reference, request_for(prompt, tokens), reply);
    return reply;
  }

  MixedModel tested{GetParam(), open_test_device()};
  MixedModel reference{GetParam(), cpu()};
};

// The cache is so small that requests are set aside and snapshots evicted. Odd seeds have LongRoPE.
TEST_P(MixedLayers, AnswerAmongRandomArrivalsAsWithoutReuse) {
  constexpr int64_t kContext = 150;
  const bool exact = tested.backend->info().is_cpu;
  int64_t reused = 0, set_aside = 0;
  for (uint64_t seed = 0; seed < (exact ? 6U : 1U); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto long_rope =
        seed % 2 == 1 ? std::optional(LongScaling{{2, 3, 4, 5, 6, 7, 8, 9}, 70}) : std::nullopt;
    MixedModel shared(GetParam(), open_test_device(), long_rope), plain(GetParam(), cpu(), long_rope);
    const EngineLimits limits{.context = kContext,
                              .cache_tokens = 280,
                              .streams = 4,
                              .chunk = seed == 0 ? 40 : 5 + random.below(50),
                              .snapshots = seed == 0 ? 1 : random.below(2)};
    ASSERT_EQ(static_cast<bool>(CachedPasses(*shared.model, limits).cache().windows()),
              GetParam() != Mixer::kRecurrent);
    Engine engine = shared.engine(limits);
    const int64_t allocations = shared.backend->allocation_count();

    const size_t count = exact ? 24 : 5;
    std::map<RequestId, GenerationRequest> requests;
    std::map<RequestId, GenerationEvent> replies;
    std::vector<Ids> earlier;
    while (requests.size() < count || !engine.idle()) {
      if (requests.size() < count && random.below(5) == 0) {
        GenerationRequest request = request_for(earlier.emplace_back(next_prompt(random, earlier, 120)),
                                                1 + random.below(exact ? 90 : 12));
        if (random.below(4) == 0) request.adapter = 0;
        requests[engine.add(request)] = request;
      }
      if (!requests.empty() && random.below(60) == 0) engine.cancel(requests.rbegin()->first);
      const int64_t waiting = engine.waiting();
      for (const GenerationEvent& event : engine.step()) {
        append(replies[event.request], event);
        if (event.ending)
          earlier.push_back(joined(requests[event.request].prompt, replies[event.request].ids));
      }
      set_aside += engine.waiting() > waiting ? 1 : 0;
    }
    EXPECT_EQ(shared.backend->allocation_count(), allocations);

    // This one keeps all keys, and takes each prompt in one pass.
    Engine lone = plain.engine({.context = kContext, .cache_tokens = kContext, .chunk = kContext});
    for (const auto& [id, reply] : replies) {
      SCOPED_TRACE(id);
      reused += reply.counts.reused;
      if (!exact) continue;
      GenerationRequest request = requests[id];
      request.max_tokens = std::ssize(reply.ids);
      lone.forget_finished();
      const GenerationEvent alone = generate_reply(lone, request);
      EXPECT_EQ(reply.ids, alone.ids);
      EXPECT_EQ(reply.logprobs.back().chosen.logprob, alone.logprobs.back().chosen.logprob);
    }
    for (const auto& [id, reply] : replies) expect_plain(plain, requests[id], reply);
  }
  if (!exact) return;
  EXPECT_GT(reused, 200);
  EXPECT_GT(set_aside, 0);
}

TEST_P(MixedLayers, AChatGoesOnFromItsLastAnswerOrFromJustBeforeTheEndOfItsLastPrompt) {
  Engine engine = tested.engine(kRoomy);
  const Ids history = some_tokens(50, 1), think_tags = some_tokens(4, 2);
  const Ids first = joined(history, think_tags);
  const Ids answer = checked_reply(engine, first, 24).ids;  // which slides the windows past the prompt

  // Qwen3.5's template drops the tags and the reasoning, which Qwen3.8's keeps.
  EXPECT_EQ(checked_reply(engine, joined(history, some_tokens(9, 3)), 1).counts.reused, 54 - kPromptTail);
  EXPECT_EQ(checked_reply(engine, joined(joined(first, answer), some_tokens(9, 4)), 1).counts.reused,
            54 + 23);
  EXPECT_GE(checked_reply(engine, first, 1).counts.reused, 54 - kPromptTail);

  GenerationRequest adapted = request_for(first, 2);
  adapted.adapter = 0;
  const GenerationEvent reply = generate_reply(engine, adapted);
  EXPECT_EQ(reply.counts.reused, 0);
  expect_plain(reference, adapted, reply);
  engine.forget_finished();
  EXPECT_EQ(checked_reply(engine, first, 1).counts.reused, 0);
}

TEST_P(MixedLayers, ASystemPromptIsKeptOnceTwoRequestsHaveSharedIt) {
  Engine engine = tested.engine(kRoomy);
  const auto with_system_prompt = [](uint64_t seed) {
    return joined(some_tokens(21), some_tokens(30, seed));
  };
  for (uint64_t seed = 1; seed < 6; ++seed)
    EXPECT_EQ(checked_reply(engine, with_system_prompt(seed), 1).counts.reused, seed > 2 ? 21 : 0) << seed;

  // Of requests that arrive together, only the first computes it.
  engine.forget_finished();
  for (uint64_t seed = 1; seed < 4; ++seed) engine.add(greedy(with_system_prompt(seed), 1));
  int64_t reused = 0;
  while (!engine.idle()) {
    for (const GenerationEvent& event : engine.step()) reused += event.counts.reused;
  }
  EXPECT_EQ(reused, 2 * 21);
}

TEST_P(MixedLayers, ADamagedAdapterLeavesNothingInTheState) {
  Adapter damaged = with_random_values(new_adapter(tested.config, 4, 4, 1));
  damaged.alpha = NAN;
  tested.model->add_adapter(damaged);
  Engine engine(*tested.model, nullptr, {.context = 256, .cache_tokens = 256, .chunk = 40, .adapters = 2});
  EXPECT_THAT(error_of([&] { generate_reply(engine, greedy(some_tokens(45), 2, 1)); }),
              HasSubstr("not finite"));
  checked_reply(engine, some_tokens(11), 2);
  const RequestId leaving = engine.add(greedy(some_tokens(60), 2, 1));
  engine.step();
  engine.cancel(leaving);
  checked_reply(engine, some_tokens(12, 1), 2);
}

INSTANTIATE_TEST_SUITE_P(Each, MixedLayers,
                         ::testing::Values(Mixer::kRecurrent, Mixer::kWindowed, Mixer::kBoth,
                                           Mixer::kSharedKeys));

Generator mixed_generator(Backend& backend, Mixer mixer, const GeneratorOptions& options) {
  return {backend, {mixed_config(mixer), std::make_unique<LivelyWeights>()}, nullptr, options};
}

TEST(MixedPlans, OnlyTheLayerWithoutAWindowGrowsWithTheContext) {
  const auto backend = open_test_device();
  const auto cache_bytes = [&](int64_t context) {
    return mixed_generator(*backend, Mixer::kWindowed, {.context = context})
        .plan.memory.of(MemoryUse::kKvCache);
  };
  // Keys and values, of two heads of 16.
  EXPECT_EQ(cache_bytes(16384) - cache_bytes(4096),
            (16384 - 4096) * 2 * 32 * size_of(backend->activation_type()));
}

TEST(MixedPlans, TakeFewerSequencesWhereTheirStateDoesNotFit) {
  const auto backend = open_test_device();
  const auto load = [&](int64_t streams, std::optional<int64_t> limit) {
    return mixed_generator(
        *backend, Mixer::kRecurrent,
        {.context = 32, .streams = streams, .cache_tokens = 256, .plan = {.memory_limit = limit}});
  };
  const Generator roomy = load(16, {});
  EXPECT_EQ(roomy.engine->limits().streams, 16);
  EXPECT_EQ(roomy.engine->limits().snapshots, 8);
  // The matrices, the convolution's three inputs, and the other convolution's two.
  constexpr int64_t kStateBytes = 4 * (8 * 24 * 8 + 3 * 160 + 2 * 64);
  EXPECT_GT(roomy.plan.memory.of(MemoryUse::kKvCache), 24 * kStateBytes);

  const int64_t limit = roomy.plan.memory.on_device() - 12 * kStateBytes;
  const Generator tight = load(16, limit);
  EXPECT_LE(tight.plan.memory.on_device(), limit);
  EXPECT_THAT(tight.engine->limits().streams, AllOf(::testing::Gt(1), ::testing::Lt(12)));
  EXPECT_GT(tight.engine->limits().snapshots, 0);
  EXPECT_EQ(generate_reply(*tight.engine, greedy(some_tokens(20), 3)).ids.size(), 3);
}

}  // namespace
}  // namespace temper
