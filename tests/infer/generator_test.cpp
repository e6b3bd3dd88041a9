#include "infer/text/generator.h"

#include "infer/served.h"

namespace temper {
namespace {

ModelSpec tiny_spec(const std::string& adapter = "") {
  const ModelSource source = find_model(tiny("model"), adapter, ModelFiles::kAll);
  return open_model(source, source.config());
}

TEST(Generator, EachAdapterAndNoneAnswerAsInAFreshRun) {
  const auto backend = open_test_device();
  const Ids prompt = some_tokens(20);
  std::vector<Adapter> adapters(2, read_adapter(tiny("adapter")));
  adapters[1].alpha *= -0.5;
  const Generator shared(*backend, tiny_spec(tiny("adapter")), nullptr,
                         {.context = 32, .adapters = {adapters[1]}});
  std::set<std::vector<float>> different;
  for (const std::optional<size_t> adapter : std::vector<std::optional<size_t>>{0, {}, 1, 0}) {
    ModelSpec alone = tiny_spec();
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
  const ModelSpec model = tiny_spec(tiny("adapter"));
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
  const double tolerance = backend->info().is_cpu ? 1e-5 : 0.06;
  EXPECT_LT(relative_error(predict(*generator.engine, prompt, 0), centred(cpu.plain_logits(prompt, 0))),
            tolerance);
  EXPECT_LT(relative_error(predict(*generator.engine, prompt, 1), centred(cpu.plain_logits(prompt, 2))),
            tolerance);
}

TEST(Generator, ARequestBeyondTheBudgetIsRefusedAndTheNextSucceeds) {
  const auto backend = open_test_device();
  const Generator generator(*backend, tiny_spec(), nullptr,
                            {.context = 256, .streams = 2, .cache_tokens = 20});
  const int64_t allocations = backend->allocation_count();
  EXPECT_THAT([&] { generator.engine->add(greedy(some_tokens(20), 1)); },
              ::testing::Throws<Error>(::testing::Property(&Error::code, ErrorCode::kTooLong)));
  const GenerationEvent reply = generate_reply(*generator.engine, greedy(some_tokens(15), 1000));
  EXPECT_EQ(reply.ids.size(), 5);
  EXPECT_EQ(reply.ending, Ending::kLength);
  EXPECT_EQ(backend->allocation_count(), allocations);
}

TEST(Generator, SizesItsCacheByTheStreamsAndTheMemory) {
  const auto backend = open_test_device();
  const auto load = [&](std::optional<int64_t> tokens, std::optional<int64_t> limit) {
    return Generator(*backend, tiny_spec(), nullptr,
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

}  // namespace
}  // namespace temper
