#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "base/option.h"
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

  void declare(OptionTable& table) {
    const auto add = table.section({"Sampling"});
    add("temperature", temperature, "0 always takes the likeliest token",
        {.range = {0, 100}, .usual = "the model's, or 0.7"});
    add("top-k", top_k, "Sample among this many tokens", {.usual = "the model's, or 0, for all"});
    add("top-p", top_p, "Sample among the tokens that hold this probability",
        {.range = {0, 1}, .usual = "the model's, or 0.95"});
    add("min-p", min_p, "Leave out tokens less likely than this share of the likeliest",
        {.range = {0, 1}, .usual = "the model's, or 0"});
    add("repetition-penalty", repetition_penalty, "Above 1, makes the tokens so far less likely",
        {.range = {0.01, 100}, .usual = "the model's, or 1"});
  }
};

// An adapter's own, if it has a generation_config.json, or else its base's.
SamplingSettings stated_sampling(const ModelSource& source);

void write_sampling(const SamplingOptions& sampling, Json& generation_config);
void write_sampling(const SamplingOptions& sampling, GgufMetadata& metadata);

}  // namespace temper
