#pragma once

#include "infer/text/engine.h"
#include "models/language/decoder.h"

namespace temper {

// The log-probabilities of the token after `prompt`, by id, less their mean: so they are the logits, less
// theirs.
inline std::vector<float> predict(Engine& engine, std::span<const int32_t> prompt,
                                  std::optional<size_t> adapter = {}) {
  const GenerationEvent reply = generate_reply(
      engine,
      {.prompt = {prompt.begin(), prompt.end()}, .adapter = adapter, .max_tokens = 1, .logprobs = INT32_MAX});
  const std::vector<TokenLogprob>& all = reply.logprobs.at(0).top;
  double mean = 0;
  for (const TokenLogprob& each : all) mean += each.logprob / static_cast<double>(all.size());
  std::vector<float> values(all.size());
  for (const TokenLogprob& each : all) values.at(each.id) = static_cast<float>(each.logprob - mean);
  return values;
}

}  // namespace temper
