#pragma once

#include <memory>
#include <string>
#include <vector>

#include "infer/text/engine.h"
#include "plan/planner.h"

namespace temper {

struct GeneratorOptions {
  int64_t context = 0;  // the most tokens of one request
  int64_t streams = 1;  // requests that run at one time, unless memory is short for their recurrent state
  // The KV cache. By default a context for each stream, up to 65,536 tokens (16,384 on the CPU) and half of
  // the spare memory, but one context at least. Fewer tokens than `context` shorten the context.
  std::optional<int64_t> cache_tokens;
  // Numbered from 0, or from 1 if the spec has an adapter: that one comes first.
  std::vector<Adapter> adapters;
  PlanOptions plan;
  // The options that a refusal tells the user to lower.
  std::string context_option = "--context";
  std::string cache_option = "--kv-tokens";
};

// What --context means for a model. One beyond the model's own gets a warning.
int64_t resolve_context(std::optional<int64_t> flag, const DecoderConfig& config);

// A model that has been planned and loaded for generation, with its engine.
struct Generator {
  // The spec's weights are used up. The codec may be null, as in Engine.
  Generator(Backend& backend, const ModelSpec& spec, const TextCodec* codec, const GeneratorOptions& options);

  Plan plan;
  std::unique_ptr<Decoder> model;
  std::unique_ptr<Engine> engine;
};

}  // namespace temper
