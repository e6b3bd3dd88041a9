#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json_fwd.h"
#include "text/chat/answer_part.h"

// What goes into the Engine, and what comes out.
namespace temper {

class TextCodec;

constexpr int64_t kMaxLogitBiases = 1024;

// The logits are changed by the repetition penalty, then by the other penalties and the bias, and then
// ops::Sample chooses.
struct SamplingOptions {
  double temperature = 0.7;  // 0 takes the likeliest token
  int64_t top_k = 0;         // 0 for no limit
  double top_p = 0.95;
  double min_p = 0;
  double repetition_penalty = 1;  // Transformers': for each token of the prompt or the answer
  double presence_penalty = 0;    // OpenAI's: subtracted from each token of the answer
  double frequency_penalty = 0;   // OpenAI's: subtracted once for each occurrence in the answer
  std::map<int32_t, float> logit_bias;
  uint64_t seed = 0;
};

struct GenerationRequest {
  std::vector<int32_t> prompt;
  std::optional<size_t> adapter;      // none for the base alone
  std::optional<int64_t> max_tokens;  // a full context also ends the answer
  SamplingOptions sampling;
  std::vector<std::string> stop;    // the answer's text, not its reasoning, ends before the first of these
  std::optional<int64_t> logprobs;  // reports each token's log-probability, and this many others
  bool continues_text = false;      // as in StreamDecoder
  // The adapter's own codec, for its text and stop tokens, in place of the engine's.
  const TextCodec* codec = nullptr;
  // The prompt is a chat's, so the answer's reasoning and its calls to `tools` come apart from its text.
  bool is_chat = false;
  std::shared_ptr<const Json> tools;
};

struct TokenLogprob {
  int32_t id = 0;
  float logprob = 0;  // the model's own: before penalties, bias and temperature
};

struct TokenLogprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // likeliest first
};

enum class Ending { kStopToken, kStopString, kLength, kCancelled, kNotFinite };

// What to tell the user of Ending::kNotFinite.
constexpr const char* kNotFiniteMessage =
    "the model's output is not finite: its weights or its adapter are damaged, or `temper doctor` will name "
    "a kernel";

struct TokenCounts {
  int64_t prompt = 0;
  int64_t reused = 0;     // prompt tokens that were found in the KV cache
  int64_t generated = 0;  // with the stop token
};

using RequestId = int64_t;

// More of one request's answer. Its events joined are the answer.
struct GenerationEvent {
  RequestId request = 0;
  // Valid UTF-8, perhaps empty. It lags behind the ids while they end in part of a character, or in what may
  // become a stop string.
  std::string text;
  std::vector<int32_t> ids;             // never a stop token, but those that spell a stop string
  std::vector<TokenLogprobs> logprobs;  // one for each id, if asked for
  std::optional<Ending> ending;         // in the request's last event
  TokenCounts counts;                   // so far
  std::string reasoning;
  std::vector<ToolCall> calls;  // each is whole
};

}  // namespace temper
