#include "infer/text/engine.h"

#include "infer/served.h"

namespace temper {
namespace {

using Replies = std::map<RequestId, GenerationEvent>;

void step_into(Engine& engine, Replies& replies) {
  for (const GenerationEvent& event : engine.step()) {
    EXPECT_FALSE(replies[event.request].ending);
    append(replies[event.request], event);
  }
}

Replies drain(Engine& engine, Replies replies = {}) {
  while (!engine.idle()) step_into(engine, replies);
  return replies;
}

TEST(Engine, GivesPeftsLogitsTokenByTokenAndAfterAChangeOfMind) {
  const Served served;
  const Rows rows = tiny_rows();
  const std::span<const int32_t> ids = rows[4]->ids;
  const std::vector<float> wanted = read_safetensors(tiny("expected.safetensors")).at("logits").to_floats();
  const int64_t context = std::ssize(ids) + 1;
  Engine engine = served.engine({.context = context, .cache_tokens = context, .chunk = 1024});
  const auto expect_prediction = [&](int64_t length) {
    const auto end = wanted.begin() + length * kTinyVocabulary;
    EXPECT_LT(relative_error(predict(engine, ids.first(length), 0), centred({end - kTinyVocabulary, end})),
              served.tolerance())
        << length;
  };
  for (const int64_t length : {1, 2, 3, 20, 21, 21, 7, 12}) expect_prediction(length);
  predict(engine, some_tokens(9));
  expect_prediction(std::ssize(ids) - 1);
}

TEST(Engine, ALongPromptInChunksEqualsOnePass) {
  const Served served;
  const Ids ids = some_tokens(300);
  Engine engine = served.engine({.context = 301, .cache_tokens = 301, .chunk = 128});
  const std::vector<float> in_chunks = predict(engine, ids, 0);
  EXPECT_LT(relative_error(in_chunks, centred(served.plain_logits(ids, 0))), served.tolerance());
}

// Compares the last step, which depends on all the keys before it.
void expect_plain_logprobs(const Served& cpu, const GenerationRequest& request, const GenerationEvent& reply,
                           double tolerance) {
  Ids tokens = request.prompt;
  tokens.insert(tokens.end(), reply.ids.begin(), reply.ids.end() - 1);
  std::vector<float> logprobs(kTinyVocabulary);
  for (const TokenLogprob& each : reply.logprobs.back().top) logprobs[each.id] = each.logprob;
  EXPECT_LT(relative_error(centred(logprobs), centred(cpu.plain_logits(tokens, request.adapter))), tolerance);
}

std::vector<float> chosen_logprobs(const GenerationEvent& reply) {
  std::vector<float> values;
  for (const TokenLogprobs& each : reply.logprobs) values.push_back(each.chosen.logprob);
  return values;
}

// Odd seeds have LongRoPE, whose frequencies change in the middle of many answers.
TEST(Engine, AnswersAmongRandomArrivalsAndCancellationsAsAlone) {
  constexpr int64_t kContext = 48;
  int64_t reused = 0;
  int64_t set_aside = 0;
  for (uint64_t seed = 0; seed < (environment("TEMPER_DEVICE") ? 2U : 6U); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto long_rope = seed % 2 == 1 ? std::optional(LongScaling{{2, 3, 4, 5, 6, 7}, 24}) : std::nullopt;
    const Served served(open_test_device(), long_rope);
    const Served cpu(open_device({.device = "cpu", .self_check = false}), long_rope);
    Engine engine =
        served.engine({kContext, kContext + 24 + random.below(60), seed < 2 ? 5 : 2 + random.below(11),
                       seed < 2 ? 20 : 2 + random.below(30)});
    const int64_t allocations = served.backend->allocation_count();

    std::map<RequestId, GenerationRequest> requests;
    std::map<RequestId, size_t> cancelled;  // after so many tokens
    std::vector<Ids> prompts;
    Replies replies;
    while (requests.size() < 20 || !engine.idle()) {
      if (requests.size() < 20 && random.below(3) == 0) {
        GenerationRequest request = greedy(prompts.emplace_back(next_prompt(random, prompts, 30)), {});
        if (random.below(2) == 0) request.max_tokens = 1 + random.below(12);
        if (random.below(3) == 0) request.adapter = random.below(2);
        if (random.below(3) == 0)
          request.sampling = {.repetition_penalty = 1.5, .frequency_penalty = 0.5, .seed = random.next()};
        request.logprobs = request.max_tokens ? 1 : 0;
        if (!served.is_exact() || random.below(4) == 0) request.logprobs = kTinyVocabulary;
        requests[engine.add(request)] = request;
      }
      if (!requests.empty() && random.below(20) == 0) {
        const RequestId id = std::next(requests.begin(), random.below(std::ssize(requests)))->first;
        engine.cancel(id);
        cancelled[id] = replies[id].ids.size();
      }
      const int64_t waiting = engine.waiting();
      step_into(engine, replies);
      set_aside += engine.waiting() > waiting ? 1 : 0;
    }
    EXPECT_EQ(served.backend->allocation_count(), allocations);

    Engine lone = cpu.engine({.context = kContext, .cache_tokens = kContext, .chunk = kContext});
    for (auto& [id, request] : requests) {
      SCOPED_TRACE(id);
      const GenerationEvent& reply = replies[id];
      const int64_t room = kContext - std::ssize(request.prompt);
      EXPECT_EQ(reply.ids.size(),
                cancelled.contains(id) ? cancelled[id] : std::min(room, request.max_tokens.value_or(room)));
      if (reply.ids.empty()) continue;
      reused += reply.counts.reused;
      if (request.logprobs == kTinyVocabulary) expect_plain_logprobs(cpu, request, reply, served.tolerance());
      if (!served.is_exact()) continue;
      lone.forget_finished();
      request.max_tokens = std::ssize(reply.ids);
      const GenerationEvent alone = generate_reply(lone, request);
      EXPECT_EQ(reply.ids, alone.ids);
      EXPECT_EQ(chosen_logprobs(reply), chosen_logprobs(alone));
    }
  }
  EXPECT_GT(reused, 0);
  EXPECT_GT(set_aside, 0);
}

TEST(Engine, ReusesAPrefixOfRunningAndFinishedRequestsUnderTheSameAdapterOnly) {
  const Served served;
  Engine engine = served.engine({.context = 64, .cache_tokens = 256, .streams = 5, .chunk = 20});
  const Ids prompt = some_tokens(20);
  Ids other = prompt;
  other[15] = prompt[14];
  const std::array ids{engine.add(greedy(prompt, 6)), engine.add(greedy(other, 2)),
                       engine.add(greedy(prompt, 2, 0))};
  Replies replies = drain(engine);
  EXPECT_EQ(replies[ids[0]].counts.reused, 0);
  EXPECT_EQ(replies[ids[1]].counts.reused, 15);
  EXPECT_EQ(replies[ids[2]].counts.reused, 0);

  Ids longer = prompt;
  longer.insert(longer.end(), replies[ids[0]].ids.begin(), replies[ids[0]].ids.end());
  EXPECT_EQ(generate_reply(engine, greedy(longer, 1)).counts.reused, 25);
  engine.forget_finished();
  EXPECT_EQ(generate_reply(engine, greedy(longer, 1)).counts.reused, 0);
  engine.claim_cache();
  EXPECT_EQ(generate_reply(engine, greedy(longer, 1)).counts.reused, 0);
}

TEST(Engine, AnswersTakeTurnsWithALongPromptAndWithOtherAdapters) {
  const Served served;
  Engine engine = served.engine({.context = 256, .cache_tokens = 256, .streams = 5, .chunk = 20});
  const std::array ids{engine.add(greedy({1}, {})), engine.add(greedy({2}, {}, 1))};
  const RequestId slow = engine.add(greedy(some_tokens(160), 1));
  Replies replies;
  while (!replies.contains(slow)) step_into(engine, replies);
  // Between eight chunks, and although neither has a limit.
  for (const RequestId id : ids) EXPECT_GE(replies[id].ids.size(), 3);
}

TEST(Engine, ACancelledRequestRunsNoOp) {
  const Served served;
  Engine engine = served.engine({.context = 64, .cache_tokens = 64, .chunk = 20});
  const std::array ids{engine.add(greedy(some_tokens(50), {})), engine.add(greedy({1}, {}))};
  engine.step();
  served.backend->observe([](const ops::Op& op, const auto&) { ADD_FAILURE() << ops::name_of(op); });
  for (const RequestId id : ids) engine.cancel(id);
  EXPECT_TRUE(engine.idle());
  EXPECT_TRUE(engine.step().empty());
}

TEST(Engine, AGreedyStepWritesOnce) {
  const Served served;
  Engine engine = served.engine({.context = 64, .cache_tokens = 256, .streams = 5, .chunk = 20});
  for (const int32_t id : {1, 2, 3}) engine.add(greedy({id}, 4));
  engine.step();
  const int64_t writes = served.backend->write_count();
  EXPECT_EQ(engine.step().size(), 3);
  EXPECT_EQ(served.backend->write_count(), writes + 1);
}

TEST(Engine, RefusesValuesOutOfRange) {
  const Served served;
  const Engine engine = served.engine({.context = 64, .cache_tokens = 64, .chunk = 20});
  const std::vector<std::pair<GenerationRequest, const char*>> cases{
      {{}, "no tokens"},
      {{.prompt = {422}}, "token 422"},
      {{.prompt = {1}, .max_tokens = 0}, "max_tokens"},
      {{.prompt = {1}, .sampling = {.temperature = NAN}}, "temperature"},
      {{.prompt = {1}, .sampling = {.repetition_penalty = 0}}, "repetition_penalty"},
      {{.prompt = {1}, .sampling = {.logit_bias = {{-1, 1}}}}, "token -1"},
      {{.prompt = {1}, .stop = {""}}, "stop string"},
      {{.prompt = {1}, .stop = {"\xC3"}}, "stop string"}};
  for (const auto& each : cases)
    EXPECT_THAT(error_of([&] { engine.check(each.first); }), HasSubstr(each.second));
}

TEST(Engine, ADamagedAdapterFailsItsOwnRequestsOnly) {
  Served served;
  served.spec.adapter->alpha = NAN;
  served.model->add_adapter(*served.spec.adapter);
  Engine engine(*served.model, nullptr, {.context = 64, .cache_tokens = 64, .chunk = 20, .adapters = 3});
  const std::vector<float> before = predict(engine, some_tokens(11));
  EXPECT_THAT(error_of([&] { generate_reply(engine, greedy(some_tokens(60), 2, 2)); }),
              HasSubstr("not finite"));
  EXPECT_EQ(predict(engine, some_tokens(11)), before);

  // Nor do the keys of one that leaves before its fault shows.
  engine.forget_finished();
  const RequestId leaving = engine.add(greedy(some_tokens(60), 2, 2));
  engine.step();
  engine.cancel(leaving);
  engine.forget_finished();
  EXPECT_EQ(predict(engine, some_tokens(11)), before);
}

}  // namespace
}  // namespace temper
