#include "infer/text/generator.h"

#include <algorithm>

#include "base/log.h"

namespace temper {
namespace {

// The defaults' limits, in tokens. More is seldom of use, so it must be asked for.
constexpr int64_t kMostUnaskedContext = 8192;
constexpr int64_t kMostUnaskedCacheOnCpu = 16384;
constexpr int64_t kMostUnaskedCacheOnGpu = 65536;

// To the planner, the KV cache is the row that a refusal may shorten.
EngineLimits limits_of(const Plan& plan, const GeneratorOptions& options, size_t adapters) {
  return {.context = std::min(options.context, plan.longest_row),
          .cache_tokens = plan.longest_row,
          .streams = options.streams,
          .chunk = plan.micro_batch_tokens,
          .adapters = adapters,
          .replay = plan.replay};
}

Plan plan_generation(Backend& backend, const ModelSpec& model, const GeneratorOptions& options,
                     size_t adapters) {
  const auto plan_for = [&](int64_t tokens, const std::string& option) {
    const Workload workload{.task = Task::kGenerate,
                            .longest_row = tokens,
                            .shortest_row = tokens,
                            .most_rows = 1,
                            .most_tokens = std::min(tokens, options.context),
                            .length_option = option,
                            .adapters = options.adapters};
    return make_plan(backend, model, workload, options.plan,
                     [&](Decoder& decoder, const Plan& plan, MemoryMeter& meter) {
                       const EngineLimits limits = limits_of(plan, options, adapters);
                       decoder.allow_positions(limits.context);
                       meter.book(MemoryUse::kRope);
                       const Engine engine(decoder, nullptr, limits);
                       meter.book(MemoryUse::kKvCache);
                     });
  };
  if (options.cache_tokens) return plan_for(*options.cache_tokens, options.cache_option);

  const Plan least = plan_for(options.context, options.context_option);
  const int64_t token_bytes =
      std::max<int64_t>(SequenceCache::bytes_per_token(backend, layers_of(model.config)), 1);
  const int64_t spare = free_room_on(backend, options.plan) - least.memory.on_device();
  const int64_t most = backend.info().is_cpu ? kMostUnaskedCacheOnCpu : kMostUnaskedCacheOnGpu;
  const int64_t tokens =
      std::min({options.streams * options.context, most, options.context + spare / 2 / token_bytes});
  return tokens > options.context ? plan_for(tokens, options.cache_option) : least;
}

}  // namespace

int64_t resolve_context(std::optional<int64_t> flag, const DecoderConfig& config) {
  if (flag > config.context)
    warn("--context {} exceeds the model's own, of {} tokens", *flag, config.context);
  return flag.value_or(std::min(config.context, kMostUnaskedContext));
}

Generator::Generator(Backend& backend, const ModelSpec& spec, const TextCodec* codec,
                     const GeneratorOptions& options) {
  const size_t adapters = options.adapters.size() + (spec.adapter ? 1 : 0);
  plan = plan_generation(backend, spec, options, adapters);
  if (plan.placement.embedding_on_host || plan.placement.streamed_layers > 0)
    inform("Plan: {}", describe(plan));
  if (plan.longest_row < options.context)
    inform("The KV cache holds {} tokens, so that is the context", plan.longest_row);
  model = load_model(backend, spec, plan, Task::kGenerate, options.adapters);
  engine = std::make_unique<Engine>(*model, codec, limits_of(plan, options, adapters));
}

}  // namespace temper
