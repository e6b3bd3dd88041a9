#pragma once

#include <set>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"
#include "infer/text/sampling_settings.h"

// The body of a request to OpenAI's API, as far as it can be read without a model.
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

  Json messages = Json::array();  // these three for a chat
  Json tools;                     // null if none is offered
  std::set<std::string> tool_names;
  std::vector<Prompt> prompts;  // for completions

  // What all choices share. The prompt and the adapter are left to be filled in, and so is an absent limit.
  GenerationRequest generation;
  SamplingSettings settings;  // those of generation.sampling that the request states
  int64_t n = 1;
  bool stream = false;
  bool include_usage = false;
};

// Whatever is wrong, unknown or unsupported is an HttpError of status 400 that names the parameter.
ApiRequest parse_request(Endpoint endpoint, std::string_view body);

}  // namespace temper::server
