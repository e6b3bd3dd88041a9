#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "infer/text/request.h"

// The sampling settings that flags, a generation_config.json or a GGUF file may state.
namespace temper {

struct GgufMetadata;
struct ModelSource;

struct SamplingSettings {
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p, min_p, repetition_penalty;

  // `options`, with what is stated here in place of its own.
  SamplingOptions over(SamplingOptions options) const;
};

// An adapter's own, if it has a generation_config.json, or else its base's.
SamplingSettings stated_sampling(const ModelSource& source);

void write_sampling(const SamplingOptions& sampling, Json& generation_config);
void write_sampling(const SamplingOptions& sampling, GgufMetadata& metadata);

}  // namespace temper
