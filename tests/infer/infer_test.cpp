#include <numeric>

#include "base/random.h"
#include "infer/generator.h"
#include "infer/kv_ranges.h"
#include "infer/predict.h"
#include "infer/stop_strings.h"
#include "tiny_llama/tiny_llama.h"

namespace temper {
namespace {

using Ids = std::vector<int32_t>;
using Replies = std::map<RequestId, GenerationEvent>;

constexpr int64_t kTinyVocabulary = 422;

Ids random_tokens(Random& random, int64_t count, int64_t vocabulary = kTinyVocabulary) {
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(vocabulary));
  return ids;
}

Ids some_tokens(int64_t count, uint64_t seed = 0) {
  Random random(seed);
  return random_tokens(random, count);
}

// Often, the start of an earlier one with a new end.
Ids next_prompt(Random& random, const std::vector<Ids>& earlier, int64_t longest) {
  Ids prompt;
  if (!earlier.empty() && random.below(3) > 0) {
    prompt = earlier[std::ssize(earlier) - 1 - random.below(std::min<int64_t>(std::ssize(earlier), 4))];
    if (random.below(2) == 0) prompt.resize(random.below(std::ssize(prompt)));
  }
  for (const int32_t id : random_tokens(random, 1 + random.below(longest / 3))) prompt.push_back(id);
  prompt.resize(std::min(std::ssize(prompt), longest));
  return prompt;
}

// Stands in for a KV cache: a row holds all that its keys would depend on.
class PretendCache {
 public:
  explicit PretendCache(int64_t capacity) : rows_(capacity) {}

  void copy(int64_t from, int64_t to, int64_t count) {
    ASSERT_LE(std::max(from, to) + count, std::ssize(rows_));
    const std::vector<uint64_t> moved(rows_.begin() + from, rows_.begin() + from + count);
    std::copy(moved.begin(), moved.end(), rows_.begin() + to);
  }

  void extend(KvRange& range, const Ids& tokens) {
    ASSERT_GE(range.rows, std::ssize(tokens));
    ASSERT_TRUE(std::equal(range.tokens.begin(), range.tokens.end(), tokens.begin()));
    const int64_t had = std::ssize(std::exchange(range.tokens, tokens));
    const std::vector<uint64_t> keys = keys_of(range);
    std::copy(keys.begin() + had, keys.end(), rows_.begin() + range.first + had);
  }

  void check(const KvRanges& ranges) const {
    int64_t end = 0;
    for (const KvRange& range : ranges.all()) {
      ASSERT_GE(range.first, std::exchange(end, range.end()));
      ASSERT_LE(end, std::ssize(rows_));
      const std::vector<uint64_t> keys = keys_of(range);
      ASSERT_TRUE(std::equal(keys.begin(), keys.end(), rows_.begin() + range.first));
    }
  }

 private:
  static std::vector<uint64_t> keys_of(const KvRange& range) {
    std::vector<uint64_t> keys;
    uint64_t key = 2 * range.kind.adapter.value_or(7) + (range.kind.long_rope ? 1 : 0);
    for (const int32_t id : range.tokens) keys.push_back(key = key * 1000003 + id);
    return keys;
  }

  std::vector<uint64_t> rows_;
};

TEST(KvRanges, KeepEverySequencesKeysThroughRandomUse) {
  constexpr int64_t kLongest = 60;
  int64_t reused = 0;
  int64_t refused = 0;
  for (uint64_t seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t capacity = kLongest + random.below(240);
    PretendCache cache(capacity);
    KvRanges ranges(capacity, 1 + random.below(20), [&](auto... run) { cache.copy(run...); });
    std::vector<KvRange*> held;
    std::vector<Ids> earlier;
    const auto release = [&](int64_t index) {
      earlier.push_back(held[index]->tokens);
      ranges.release(*held[index]);
      held.erase(held.begin() + index);
    };
    for (int step = 0; step < 400 && !HasFailure(); ++step) {
      const int64_t index = held.empty() ? -1 : random.below(std::ssize(held));
      if (index < 0 || random.below(5) == 0) {
        const Ids prompt = earlier.emplace_back(next_prompt(random, earlier, kLongest));
        KvRange* range = ranges.acquire(prompt, {random.below(4) / 3, random.below(9) == 0}, kLongest);
        ASSERT_TRUE(range != nullptr || !held.empty());
        if (range == nullptr) continue;
        ASSERT_LT(range->tokens.size(), prompt.size());
        reused += range->tokens.empty() ? 0 : 1;
        cache.extend(*held.emplace_back(range), prompt);
      } else if (Ids tokens = held[index]->tokens; std::ssize(tokens) == kLongest || random.below(12) == 0) {
        release(index);
      } else if (tokens.push_back(step); ranges.grow(*held[index], std::ssize(tokens))) {
        cache.extend(*held[index], tokens);
      } else {
        ASSERT_GT(held.size(), 1);
        ++refused;
        release(index);
      }
      cache.check(ranges);
    }
  }
  EXPECT_GT(reused, 100);
  EXPECT_GT(refused, 10);
}

TEST(KvRanges, DropTheOldestKeysFirst) {
  KvRanges ranges(30, 1, [](auto...) {});
  const auto use = [&](uint64_t seed) {
    const Ids tokens = some_tokens(10, seed);
    KvRange& range = *ranges.acquire(tokens, {}, 10);
    const int64_t found = std::ssize(std::exchange(range.tokens, tokens));
    ranges.release(range);
    return found;
  };
  for (const uint64_t seed : {1, 2, 3, 4}) EXPECT_EQ(use(seed), 0);
  EXPECT_EQ(use(3), 9);
  EXPECT_EQ(use(4), 9);
  EXPECT_EQ(use(1), 0);
}

TEST(StopStrings, CutTheTextAtTheFirstOneHoweverItArrives) {
  Random random(1);
  const auto letters = [&](int64_t count) {
    std::string text;
    while (count-- > 0) text += std::array{"a", "b", "é", "è"}[random.below(4)];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector stops{letters(2 + random.below(3)), letters(3)};
    StopStrings filter(stops);
    std::string text;
    std::string shown;
    size_t cut = std::string::npos;
    for (int chunks = 0; chunks < 8 && cut == std::string::npos; ++chunks) {
      const std::string chunk = letters(random.below(3));
      text += chunk;
      shown += filter.push(chunk);
      cut = std::min(text.find(stops[0]), text.find(stops[1]));
      ASSERT_EQ(filter.found(), cut != std::string::npos);
      ASSERT_FALSE(shown.ends_with('\xC3'));
      const std::string held = text.substr(shown.size());
      ASSERT_TRUE(filter.found() || stops[0].starts_with(held) || stops[1].starts_with(held));
    }
    ASSERT_EQ(shown + filter.finish(), text.substr(0, cut));
  }
}

// The tiny model with its adapter as number 0, and as number 1 at another strength.
struct Served {
  explicit Served(std::unique_ptr<Backend> device = open_test_device(),
                  std::optional<LongScaling> long_rope = {})
      : backend(std::move(device)) {
    blueprint.config.rope.long_rope = std::move(long_rope);
    model = std::make_unique<Decoder>(*backend, blueprint.config, *blueprint.weights);
    model->add_adapter(*blueprint.adapter);
    blueprint.adapter->alpha *= -0.5;
    model->add_adapter(*blueprint.adapter);
  }

  Engine engine(EngineLimits limits, const TextCodec* codec = nullptr) const {
    limits.adapters = 2;
    return {*model, codec, limits};
  }

  bool is_exact() const { return backend->info().id == "cpu"; }
  double tolerance() const { return is_exact() ? 1e-5 : 0.06; }

  // By training's pass, which knows no cache.
  std::vector<float> plain_logits(std::span<const int32_t> tokens, std::optional<size_t> adapter) const {
    model->allow_positions(std::ssize(tokens));
    model->use_adapter(adapter);
    TokenBatch batch;
    batch.add_sequence(tokens);
    batch.outputs = {static_cast<int32_t>(tokens.size() - 1)};
    std::vector<float> values;
    const auto compute = [&] {
      nn::Tape tape = model->make_tape(batch.size(), false);
      values = backend->read_floats(model->logits(tape, batch));
    };
    backend->prepare(compute);
    compute();
    return values;
  }

  std::unique_ptr<Backend> backend;
  ModelSource source = find_model(tiny("model"), tiny("adapter"), ModelFiles::kAll);
  Blueprint blueprint = open_blueprint(source, source.config());
  std::unique_ptr<Decoder> model;
};

std::vector<float> centred(std::vector<float> values) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (float& value : values) value -= static_cast<float>(mean);
  return values;
}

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

GenerationRequest greedy(Ids prompt, std::optional<int64_t> max_tokens, std::optional<size_t> adapter = {}) {
  return {std::move(prompt), adapter, max_tokens, {.temperature = 0}};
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

Blueprint tiny_blueprint(const std::string& adapter = "") {
  const ModelSource source = find_model(tiny("model"), adapter, ModelFiles::kAll);
  return open_blueprint(source, source.config());
}

TEST(Generator, Pitfall34EachAdapterAndNoneAnswerAsInAFreshRun) {
  const auto backend = open_test_device();
  const Ids prompt = some_tokens(20);
  std::vector<Adapter> adapters(2, read_adapter(tiny("adapter")));
  adapters[1].alpha *= -0.5;
  const Generator shared(*backend, tiny_blueprint(tiny("adapter")), nullptr,
                         {.context = 32, .adapters = {adapters[1]}});
  std::set<std::vector<float>> different;
  for (const std::optional<size_t> adapter : std::vector<std::optional<size_t>>{0, {}, 1, 0}) {
    Blueprint alone = tiny_blueprint();
    if (adapter) alone.adapter = adapters[*adapter];
    const Generator fresh(*backend, alone, nullptr, {.context = 32});
    const std::vector<float> wanted =
        predict(*fresh.engine, prompt, adapter ? std::optional<size_t>(0) : adapter);
    EXPECT_EQ(predict(*shared.engine, prompt, adapter), wanted);
    different.insert(wanted);
  }
  EXPECT_EQ(different.size(), 3);
  EXPECT_THAT(error_of([&] { shared.engine->add(greedy(prompt, 1, 2)); }), HasSubstr("no adapter 2"));
}

TEST(Generator, PlansForTheLargestRankAmongItsAdapters) {
  const auto backend = open_test_device();
  const Blueprint model = tiny_blueprint(tiny("adapter"));
  Adapter wide = new_adapter(model.config, 40, 40, 1);
  Random random(1);
  for (auto& [key, tensor] : wide.tensors) {
    std::vector<float> values(tensor.count());
    for (float& value : values) value = random.symmetric(0.1F);
    tensor = HostTensor::from_floats(std::move(values), tensor.shape);
  }
  const Generator generator(*backend, model, nullptr, {.context = 32, .adapters = {wide}});
  EXPECT_EQ(generator.plan.placement.lora_rank, 40);

  const Served cpu(open_device({.device = "cpu", .self_check = false}));
  cpu.model->add_adapter(wide);
  const Ids prompt = some_tokens(20);
  const double tolerance = backend->info().id == "cpu" ? 1e-5 : 0.06;
  EXPECT_LT(relative_error(predict(*generator.engine, prompt, 0), centred(cpu.plain_logits(prompt, 0))),
            tolerance);
  EXPECT_LT(relative_error(predict(*generator.engine, prompt, 1), centred(cpu.plain_logits(prompt, 2))),
            tolerance);
}

TEST(Generator, Pitfall43ARequestBeyondTheBudgetIsRefusedAndTheNextSucceeds) {
  const auto backend = open_test_device();
  const Generator generator(*backend, tiny_blueprint(), nullptr,
                            {.context = 256, .streams = 2, .cache_tokens = 20});
  const int64_t allocations = backend->allocation_count();
  EXPECT_THROW(generator.engine->add(greedy(some_tokens(20), 1)), RequestTooLong);
  const GenerationEvent reply = generate_reply(*generator.engine, greedy(some_tokens(15), 1000));
  EXPECT_EQ(reply.ids.size(), 5);
  EXPECT_EQ(reply.ending, Ending::kLength);
  EXPECT_EQ(backend->allocation_count(), allocations);
}

TEST(Generator, SizesItsCacheByTheStreamsAndTheMemory) {
  const auto backend = open_test_device();
  const auto load = [&](std::optional<int64_t> tokens, std::optional<int64_t> limit) {
    return Generator(*backend, tiny_blueprint(), nullptr,
                     {.context = 2048, .streams = 5, .cache_tokens = tokens, .plan = {.memory_limit = limit}})
        .plan;
  };
  const Plan roomy = load({}, {});
  EXPECT_EQ(roomy.longest_row, 5 * 2048);
  const Plan tight = load({}, roomy.memory.on_device() - 1);
  EXPECT_THAT(tight.longest_row, AllOf(::testing::Gt(2048), ::testing::Lt(4 * 2048)));
  EXPECT_THAT(error_of([&] { load(1 << 20, roomy.memory.on_device()); }),
              HasSubstr("would fit with --kv-tokens"));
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
  served.blueprint.adapter->alpha = NAN;
  served.model->add_adapter(*served.blueprint.adapter);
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

// The sampling options as their comments define them, from the model's own log-probabilities. Those are the
// logits less one number, which `offset` adds back, since the repetition penalty depends on their signs.
int32_t choice_by_definition(const GenerationRequest& request, std::span<const int32_t> answer,
                             const std::vector<TokenLogprob>& logprobs, double offset, double uniform) {
  const SamplingOptions& options = request.sampling;
  std::vector<std::pair<double, int32_t>> order;
  for (const auto& [id, logprob] : logprobs) {
    double logit = logprob + offset;
    const auto times = static_cast<double>(std::count(answer.begin(), answer.end(), id));
    if (times > 0 || std::count(request.prompt.begin(), request.prompt.end(), id) > 0)
      logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
    logit -= (times > 0 ? options.presence_penalty : 0) + times * options.frequency_penalty;
    order.emplace_back(-(logit + (options.logit_bias.contains(id) ? options.logit_bias.at(id) : 0)), id);
  }
  std::sort(order.begin(), order.end());
  if (options.temperature == 0) return order[0].second;
  if (options.top_k > 0) order.resize(options.top_k);
  std::vector<double> running;
  size_t likely = 0;
  for (const auto& each : order) {
    const double weight = std::exp((order[0].first - each.first) / options.temperature);
    running.push_back((running.empty() ? 0 : running.back()) + weight);
    likely += weight >= options.min_p ? 1 : 0;
  }
  const size_t nucleus =
      std::lower_bound(running.begin(), running.end(), options.top_p * running.back()) - running.begin() + 1;
  const double total = running[std::min(likely, nucleus) - 1];
  return order[std::upper_bound(running.begin(), running.end(), uniform * total) - running.begin()].second;
}

TEST(Engine, SamplesAsItsOptionsAreDefined) {
  const Served served;
  Engine engine = served.engine({.context = 64, .cache_tokens = 256, .streams = 5, .chunk = 20});
  const std::map<int32_t, float> favourites{{5, 6}, {6, 5.5}, {7, 5}, {300, 5}};
  std::map<RequestId, GenerationRequest> requests;
  for (const SamplingOptions& options : std::vector<SamplingOptions>{
           {.temperature = 1, .top_p = 1, .seed = 1},
           {.temperature = 0.5, .top_k = 20, .top_p = 0.8, .seed = 2},
           {.temperature = 1.5, .top_p = 1, .min_p = 0.4, .seed = 3},
           {.temperature = 0, .repetition_penalty = 3},
           {.temperature = 0, .repetition_penalty = 0.4, .logit_bias = {{5, 1}, {300, 4}}},
           {.temperature = 0, .presence_penalty = 2, .logit_bias = favourites},
           {.top_k = 5, .frequency_penalty = 1, .logit_bias = favourites, .seed = 4}}) {
    const GenerationRequest request{
        .prompt = {5, 6, 100}, .max_tokens = 12, .sampling = options, .logprobs = kTinyVocabulary};
    requests[engine.add(request)] = request;
  }
  std::vector<float> first_logits;  // of token 0 in each row, before any penalty
  served.backend->observe([&](const ops::Op& op, const auto& run) {
    run();
    const auto* project = std::get_if<ops::Project>(&op);
    if (project != nullptr && project->out.cols == kTinyVocabulary)
      first_logits = served.backend->read_floats(project->out.slice_cols(0, 1));
  });
  std::map<RequestId, Ids> answers;
  std::map<RequestId, Random> draws;
  while (!engine.idle()) {
    first_logits.clear();
    size_t row = 0;
    for (const GenerationEvent& event : engine.step()) {
      const GenerationRequest& request = requests[event.request];
      const std::vector<TokenLogprob>& all = event.logprobs.at(0).top;
      const auto first =
          std::find_if(all.begin(), all.end(), [](const TokenLogprob& each) { return each.id == 0; });
      const float uniform = draws.try_emplace(event.request, request.sampling.seed).first->second.uniform();
      Ids& answer = answers[event.request];
      EXPECT_EQ(event.ids[0],
                choice_by_definition(request, answer, all, first_logits.at(row++) - first->logprob, uniform))
          << "request " << event.request << ", token " << answer.size();
      answer.push_back(event.ids[0]);
      double total = 0;
      for (const TokenLogprob& each : all) total += std::exp(each.logprob);
      EXPECT_NEAR(total, 1, 1e-5);
    }
  }
}

// Makes the model say `ids`, which all differ: each has a smaller bias than the one before, and comes once.
GenerationRequest dictated(const Ids& ids) {
  GenerationRequest request = greedy({1}, std::ssize(ids));
  request.sampling.presence_penalty = 100;
  for (size_t i = 0; i < ids.size(); ++i)
    request.sampling.logit_bias[ids[i]] = 100 - 9 * static_cast<float>(i);
  return request;
}

TEST(Engine, Pitfall45StreamsWholeCharactersAndNoPartOfAStopString) {
  const Served served;
  const TextCodec codec(tiny("model"));
  Engine engine = served.engine({.context = 64, .cache_tokens = 64, .chunk = 20}, &codec);
  const auto say = [&](const Ids& ids, std::vector<std::string> stop, Ending ending) {
    GenerationRequest request = dictated(ids);
    request.stop = std::move(stop);
    std::vector<std::string> chunks;
    const auto on_text = [&](const std::string& chunk) {
      if (!chunk.empty()) chunks.push_back(chunk);
      return true;
    };
    EXPECT_EQ(generate_reply(engine, request, on_text).ending, ending);
    return chunks;
  };
  Ids ids = codec.encode("Ж語😀");
  ASSERT_EQ(ids.size(), 9);
  EXPECT_THAT(say(ids, {}, Ending::kLength), ElementsAre("Ж", "語", "😀"));
  EXPECT_THAT(say(ids, {"x", "語😀"}, Ending::kStopString), ElementsAre("Ж"));
  EXPECT_THAT(say(ids, {"Ж!", "😀!"}, Ending::kLength), ElementsAre("Ж語", "😀"));
  ids[4] = codec.encode_document("").ids.back();
  EXPECT_THAT(say(ids, {}, Ending::kStopToken), ElementsAre("Ж", "\uFFFD"));
}

}  // namespace
}  // namespace temper
