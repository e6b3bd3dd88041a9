#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"
#include "infer/text/sampling_settings.h"

// A request for text, whichever API it came through, as far as it can be read without a model.
namespace temper::server {

constexpr int64_t kMaxBodyBytes = 4 * kMiB;
constexpr int64_t kMaxChoices = 128;  // n for each prompt
constexpr int64_t kMaxTopLogprobs = 20;
constexpr size_t kMaxStops = 16;
constexpr size_t kMaxStopBytes = 1024;

enum class Endpoint { kChat, kCompletions };

using Prompt = std::variant<std::string, std::vector<int32_t>>;

struct ApiRequest {
  Endpoint endpoint = Endpoint::kChat;
  std::optional<std::string> model;

  // For kChat. `tools` is null if none is offered.
  Json messages = Json::array();
  Json tools;
  Json template_kwargs = Json::object();
  std::optional<std::string> reasoning_effort;
  // For kCompletions.
  std::vector<Prompt> prompts;

  // What all choices share. Service fills in the prompt, the adapter and an absent limit.
  GenerationRequest generation;
  SamplingSettings settings;  // those of generation.sampling that the request states
  int64_t n = 1;
  bool stream = false;
  bool include_usage = false;
};

}  // namespace temper::server
