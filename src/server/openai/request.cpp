#include "server/openai/answer.h"

#include <cmath>
#include <random>

#include "base/json_fields.h"
#include "base/quote.h"
#include "base/strings.h"
#include "server/http/server.h"
#include "text/chat/template_kwargs.h"

namespace temper::server {
namespace {

uint64_t read_seed(const JsonFields& fields) {
  const Json* seed = fields.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) fields.reject("seed", "a whole number of 64 bits");
  return seed != nullptr ? seed->get<uint64_t>() : std::random_device()();
}

std::map<int32_t, float> read_logit_bias(const JsonFields& fields) {
  std::map<int32_t, float> biases;
  if (!fields.object("logit_bias")) return biases;
  for (const auto& [key, bias] : fields.at("logit_bias").get_ref<const Json::object_t&>()) {
    const std::optional<int64_t> id = parse_count(key);
    if (!id || *id > INT32_MAX)
      fields.refuse("logit_bias", "should be keyed by token ids, but has " + quote(key));
    if (!bias.is_number() || std::abs(bias.get<double>()) > 100)
      fields.reject("logit_bias", "made of numbers from -100 to 100", &bias);
    biases[static_cast<int32_t>(*id)] = bias.get<float>();
  }
  return biases;
}

SamplingSettings read_settings(const JsonFields& fields) {
  SamplingSettings settings{.temperature = fields.number("temperature", 0, 100),
                            .top_k = fields.whole("top_k", -1, INT32_MAX),
                            .top_p = fields.number("top_p", 0, 1),
                            .min_p = fields.number("min_p", 0, 1),
                            .repetition_penalty = fields.number("repetition_penalty", 0.01, 100)};
  if (settings.top_k == -1) settings.top_k = 0;
  return settings;
}

// The defaults are OpenAI's, not the command line's.
SamplingOptions read_sampling(const JsonFields& fields) {
  return {.temperature = 1,
          .top_p = 1,
          .presence_penalty = fields.number("presence_penalty", -2, 2).value_or(0),
          .frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(0),
          .logit_bias = read_logit_bias(fields),
          .seed = read_seed(fields)};
}

std::vector<std::string> read_stops(const JsonFields& fields) {
  std::vector<std::string> stops;
  const Json* given = fields.find("stop");
  if (given == nullptr) return stops;
  const std::string wanted = fmt::format("up to {} strings of 1 to {} bytes", kMaxStops, kMaxStopBytes);
  if (given->is_object() || given->size() > kMaxStops) fields.reject("stop", wanted);
  for (const Json& stop : *given) {  // a lone string is a list of itself
    if (stop.is_string()) stops.push_back(stop.get<std::string>());
    if (!stop.is_string() || stops.back().empty() || stops.back().size() > kMaxStopBytes)
      fields.reject("stop", wanted, &stop);
  }
  return stops;
}

void read_streaming(const JsonFields& fields, ApiRequest& request) {
  request.stream = fields.flag("stream", false);
  const std::optional<JsonFields> options = fields.object("stream_options");
  if (!options) return;
  if (!request.stream) fields.refuse("stream_options", "needs \"stream\" to be true");
  request.include_usage = options->flag("include_usage", false);
  options->require("include_obfuscation", false);
  options->refuse_unknown_keys();
}

// A tool goes to the template as it is, so its other keys are the template's to use.
void check_tool(const Json& object, const std::string& place) {
  const JsonFields tool(object, "", place + ".");
  tool.require("type", "function");
  const JsonFields function = tool.section("function");
  function.require("strict", false);
  if (function.text("name").empty()) function.reject("name", "a string that is not empty");
}

void read_tools(const JsonFields& fields, ApiRequest& request) {
  fields.allow_only("tool_choice", {"auto", "none"});
  fields.allow_only("parallel_tool_calls", {true});
  const Json& tools = fields.list("tools");
  if (tools.empty() || fields.text("tool_choice", "") == "none") return;
  for (size_t i = 0; i < tools.size(); ++i) check_tool(tools[i], fmt::format("tools[{}]", i));
  request.tools = tools;
}

void read_thinking(const JsonFields& fields, ApiRequest& request) {
  fields.allow_only("reasoning_effort", {"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  request.reasoning_effort = fields.optional_text("reasoning_effort");
  if (!fields.object("chat_template_kwargs")) return;
  try {
    request.template_kwargs = checked_template_kwargs(fields.at("chat_template_kwargs"));
  } catch (const Error& error) {
    fields.refuse("chat_template_kwargs", fmt::format("cannot be used: {}", error.what()));
  }
}

void read_chat(const JsonFields& fields, ApiRequest& request) {
  request.messages = fields.at("messages");
  read_tools(fields, request);
  read_thinking(fields, request);

  GenerationRequest& generation = request.generation;
  if (const auto limit = fields.whole("max_completion_tokens", 1, INT32_MAX)) {
    if (generation.max_tokens.value_or(*limit) != *limit)
      fields.refuse("max_tokens", "differs from \"max_completion_tokens\": give one");
    generation.max_tokens = limit;
  }
  const int64_t alternatives = fields.whole("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (fields.flag("logprobs", false)) {
    generation.logprobs = alternatives;
  } else if (alternatives > 0) {
    fields.refuse("top_logprobs", "needs \"logprobs\" to be true");
  }

  fields.allow_only("response_format", {Json::object({{"type", "text"}})});
  fields.allow_only("modalities", {Json::array({"text"})});
  fields.allow_only("store", {false});
  fields.allow_only("service_tier", {"auto", "default"});
  for (const char* key :
       {"audio", "function_call", "functions", "moderation", "prediction", "prompt_cache_options",
        "prompt_cache_retention", "verbosity", "web_search_options"})
    fields.allow_only(key);
  // Labels, which change no answer.
  fields.object("metadata");
  for (const char* key : {"safety_identifier", "prompt_cache_key"}) fields.optional_text(key);
}

void read_completions(const JsonFields& fields, ApiRequest& request) {
  const auto add_prompt = [&](const Json& prompt) {
    constexpr const char* kWanted = "a string, a list of token ids, or a list of either";
    if (prompt.is_string()) {
      request.prompts.emplace_back(prompt.get<std::string>());
      return;
    }
    if (!prompt.is_array() || prompt.empty()) fields.reject("prompt", kWanted, &prompt);
    for (const Json& id : prompt) {
      const double number = id.is_number() ? id.get<double>() : -1;
      if (number < 0 || number > INT32_MAX || number != std::floor(number))
        fields.reject("prompt", kWanted, &id);
    }
    request.prompts.emplace_back(prompt.get<std::vector<int32_t>>());
  };
  const Json& given = fields.at("prompt");
  if (!given.is_array() || given.empty() || given.front().is_number()) {
    add_prompt(given);
  } else if (std::ssize(given) * request.n <= kMaxChoices) {
    for (const Json& prompt : given) add_prompt(prompt);
  } else {
    fields.refuse("prompt", fmt::format("has {} prompts, which with n = {} are more than {} choices",
                                        given.size(), request.n, kMaxChoices));
  }
  request.generation.logprobs = fields.whole("logprobs", 0, kMaxTopLogprobs);
  fields.allow_only("best_of", {request.n});
  fields.allow_only("echo", {false});
  fields.allow_only("suffix", {""});
}

const char* code_of(FieldError::Problem problem) {
  using enum FieldError::Problem;
  if (problem == kMissing) return "missing_required_parameter";
  if (problem == kUnknownKey) return "unknown_parameter";
  if (problem == kUnsupportedKey) return "unsupported_parameter";
  return problem == kUnsupportedValue ? "unsupported_value" : "invalid_value";
}

}  // namespace

ApiRequest parse_request(Endpoint endpoint, std::string_view body) try {
  const Json object = parse_json(body, "the request's body");
  if (!object.is_object()) fail("the request's body must be a JSON object, got {}", object.type_name());
  const JsonFields fields(object, "");
  ApiRequest request{.endpoint = endpoint, .model = fields.optional_text("model")};
  request.n = fields.whole("n", 1, kMaxChoices).value_or(1);
  request.generation.max_tokens = fields.whole("max_tokens", 1, INT32_MAX);
  request.settings = read_settings(fields);
  request.generation.sampling = request.settings.over(read_sampling(fields));
  request.generation.stop = read_stops(fields);
  read_streaming(fields, request);
  fields.optional_text("user");  // a label
  if (endpoint == Endpoint::kChat) {
    read_chat(fields, request);
  } else {
    read_completions(fields, request);
  }
  fields.refuse_unknown_keys();
  return request;
} catch (const FieldError& error) {
  throw HttpError(400, error.what(), code_of(error.problem), error.path);
} catch (const Error& error) {
  throw HttpError(400, error.what(), "invalid_json");
}

}  // namespace temper::server
