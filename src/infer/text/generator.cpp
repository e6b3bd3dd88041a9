#include "infer/text/generator.h"

#include <algorithm>

#include "base/log.h"
#include "infer/text/cached_passes.h"

namespace temper {
namespace {

// The defaults' limits, in tokens. More is seldom of use, so it must be asked for.
constexpr int64_t kMostUnaskedContext = 8192;
constexpr int64_t kMostUnaskedCacheOnCpu = 16384;
constexpr int64_t kMostUnaskedCacheOnGpu = 65536;

// There is one for every two streams, but a chat needs the end of its last prompt and that of its last
// answer.
constexpr int64_t kLeastSnapshots = 2;

struct PlannedEngine {
  Plan plan;
  EngineLimits limits;
};

// To the planner, the KV cache is the row that a refusal may shorten.
EngineLimits within(const Plan& plan, EngineLimits limits) {
  limits.context = std::min(limits.context, plan.longest_row);
  limits.cache_tokens = plan.longest_row;
  limits.chunk = plan.micro_batch_tokens;
  limits.replay = plan.replay;
  return limits;
}

PlannedEngine plan_engine(Backend& backend, const ModelSpec& model, const GeneratorOptions& options,
                          const EngineLimits& wanted) {
  const bool of_one_context = !options.cache_tokens && wanted.cache_tokens == options.context;
  const Workload workload{.task = Task::kGenerate,
                          .longest_row = wanted.cache_tokens,
                          .shortest_row = wanted.cache_tokens,
                          .most_rows = 1,
                          .most_tokens = std::min(wanted.cache_tokens, options.context),
                          .length_option = of_one_context ? options.context_option : options.cache_option,
                          .adapters = options.adapters};
  const Plan plan = make_plan(backend, model, workload, options.plan,
                              [&](Decoder& decoder, const Plan& each, MemoryMeter& meter) {
                                const EngineLimits limits = within(each, wanted);
                                decoder.allow_positions(limits.context);
                                meter.book(MemoryUse::kRope);
                                const Engine engine(decoder, nullptr, limits);
                                meter.book(MemoryUse::kKvCache);
                              });
  return {plan, within(plan, wanted)};
}

// The limits that `with` gives for the largest count from `least` to `most` whose cache takes at most half of
// `spare` more than `limits`' does. What it takes is subtracted.
EngineLimits grown(const Backend& backend, const DecoderConfig& config, const EngineLimits& limits,
                   int64_t& spare, int64_t least, int64_t most,
                   const std::function<EngineLimits(int64_t)>& with) {
  const int64_t before = CachedPasses::bytes(backend, config, limits);
  const auto growth = [&](int64_t count) {
    return CachedPasses::bytes(backend, config, with(count)) - before;
  };
  for (int64_t count = most; least < most; count = most - (most - least) / 2) {
    if (growth(count) <= spare / 2) {
      least = count;
    } else {
      most = count - 1;
    }
  }
  spare -= growth(least);
  return with(least);
}

// It plans for the least that will do, and then shares out the spare memory: first to sequences, then to
// tokens.
PlannedEngine plan_generation(Backend& backend, const ModelSpec& model, const GeneratorOptions& options) {
  const bool recurrent = SequenceCache::is_recurrent(layers_of(model.config));
  const PlannedEngine least = plan_engine(backend, model, options,
                                          {.context = options.context,
                                           .cache_tokens = options.cache_tokens.value_or(options.context),
                                           .streams = recurrent ? 1 : options.streams,
                                           .adapters = options.adapters.size() + (model.adapter ? 1 : 0)});
  int64_t spare = free_room_on(backend, options.plan) - least.plan.memory.on_device();
  const int64_t slots = options.streams + std::max(kLeastSnapshots, options.streams / 2);
  EngineLimits limits =
      grown(backend, model.config, least.limits, spare, least.limits.slots(), slots, [&](int64_t count) {
        EngineLimits more = least.limits;
        more.streams = std::clamp(count - count / 4, more.streams, options.streams);
        more.snapshots = count - more.streams;
        return more;
      });
  if (!options.cache_tokens) {
    const int64_t most = backend.info().is_cpu ? kMostUnaskedCacheOnCpu : kMostUnaskedCacheOnGpu;
    limits = grown(backend, model.config, limits, spare, limits.cache_tokens,
                   std::min(limits.streams * options.context, most), [&](int64_t tokens) {
                     EngineLimits more = limits;
                     more.cache_tokens = tokens;
                     return more;
                   });
  }
  const auto bytes = [&](const EngineLimits& each) {
    return CachedPasses::bytes(backend, model.config, each);
  };
  if (limits.cache_tokens == least.limits.cache_tokens && bytes(limits) == bytes(least.limits))
    return {least.plan, limits};
  return plan_engine(backend, model, options, limits);
}

}  // namespace

int64_t resolve_context(std::optional<int64_t> flag, const DecoderConfig& config) {
  if (flag > config.context)
    warn("--context {} exceeds the model's own, of {} tokens", *flag, config.context);
  return flag.value_or(std::min(config.context, kMostUnaskedContext));
}

Generator::Generator(Backend& backend, const ModelSpec& spec, const TextCodec* codec,
                     const GeneratorOptions& options) {
  const auto [chosen, limits] = plan_generation(backend, spec, options);
  plan = chosen;
  if (plan.placement.embedding_on_host || plan.placement.host_expert_layers > 0 ||
      plan.placement.streamed_layers > 0)
    inform("Plan: {}", describe(plan));
  if (plan.longest_row < options.context)
    inform("The KV cache holds {} tokens, so that is the context", plan.longest_row);
  if (limits.streams < options.streams) {
    inform("There is memory for the recurrent state of {} answers at a time, not {}", limits.streams,
           options.streams);
  }
  model = load_model(backend, spec, plan, Task::kGenerate, options.adapters);
  engine = std::make_unique<Engine>(*model, codec, limits);
}

}  // namespace temper
