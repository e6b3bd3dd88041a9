#include "server/api_request.h"

#include <charconv>
#include <cmath>
#include <random>

#include "base/quote.h"
#include "server/http.h"

namespace temper::server {
namespace {

// A JSON object, each of whose keys must be asked for. Null counts as absent.
class Parameters {
 public:
  // `prefix` goes before the keys in messages.
  Parameters(const Json& object, std::string prefix) : object_(object), prefix_(std::move(prefix)) {}

  const Json* find(const std::string& key) {
    asked_.insert(key);
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  const Json& require(const char* key) {
    if (const Json* value = find(key)) return *value;
    refuse(key, "is missing", "missing_required_parameter");
  }

  // `kind` is a member such as &Json::is_string.
  const Json* find(const char* key, bool (Json::*kind)() const noexcept, std::string_view wanted) {
    const Json* value = find(key);
    if (value != nullptr && !(value->*kind)()) reject(key, wanted, *value);
    return value;
  }

  std::optional<bool> flag(const char* key) {
    const Json* value = find(key, &Json::is_boolean, "true or false");
    return value != nullptr ? std::optional(value->get<bool>()) : std::nullopt;
  }

  std::optional<double> number(const char* key, double low, double high) {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    if (!is_between(*value, low, high)) reject(key, fmt::format("a number from {} to {}", low, high), *value);
    return value->get<double>();
  }

  std::optional<int64_t> whole(const char* key, int64_t low, int64_t high) {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    if (!is_whole(*value, low, high))
      reject(key, fmt::format("a whole number from {} to {}", low, high), *value);
    return value->get<int64_t>();
  }

  // For what Temper lacks: it must be absent, or have one of the values that ask for nothing.
  void allow_only(const char* key, const std::vector<Json>& harmless = {}) {
    const Json* value = find(key);
    if (value == nullptr || std::find(harmless.begin(), harmless.end(), *value) != harmless.end()) return;
    if (harmless.empty()) refuse(key, "is not supported", "unsupported_parameter");
    std::string values;
    for (const Json& each : harmless) values += (values.empty() ? "" : " or ") + to_text(each);
    refuse(key, fmt::format("is supported only as {}, got {}", values, shown(*value)), "unsupported_value");
  }

  void check_all_asked_for() const {
    for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
      if (!value.is_null() && !asked_.contains(key))
        refuse(key, "is not a parameter that Temper knows", "unknown_parameter");
    }
  }

  [[noreturn]] void reject(const std::string& key, std::string_view wanted, const Json& value) const {
    refuse(key, fmt::format("must be {}, got {}", wanted, shown(value)), "invalid_value");
  }

  [[noreturn]] void refuse(const std::string& key, std::string_view problem, const char* code) const {
    throw HttpError(400, fmt::format("{} {}", quote(prefix_ + key), problem), code, prefix_ + key);
  }

  static bool is_between(const Json& value, double low, double high) {
    return value.is_number() && value.get<double>() >= low && value.get<double>() <= high;
  }
  static bool is_whole(const Json& value, double low, double high) {
    return is_between(value, low, high) && value.get<double>() == std::floor(value.get<double>());
  }

 private:
  static std::string shown(const Json& value) {
    if (value.is_string()) return quote(value.get_ref<const std::string&>());
    const std::string text = to_text(value);
    return text.size() <= 60 ? text : fmt::format("an {} of {} items", value.type_name(), value.size());
  }

  const Json& object_;
  std::string prefix_;
  std::set<std::string> asked_;
};

uint64_t read_seed(Parameters& parameters) {
  const Json* seed = parameters.find("seed", &Json::is_number_integer, "a whole number of 64 bits");
  return seed != nullptr ? seed->get<uint64_t>() : std::random_device()();
}

std::map<int32_t, float> read_logit_bias(Parameters& parameters) {
  std::map<int32_t, float> biases;
  const Json* object = parameters.find("logit_bias", &Json::is_object, "an object of token ids and numbers");
  if (object == nullptr) return biases;
  for (const auto& [key, bias] : object->get_ref<const Json::object_t&>()) {
    int32_t id = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0)
      parameters.reject("logit_bias", "keyed by token ids", key);
    if (!Parameters::is_between(bias, -100, 100))
      parameters.reject("logit_bias", "made of numbers from -100 to 100", bias);
    biases[id] = bias.get<float>();
  }
  return biases;
}

SamplingSettings read_settings(Parameters& parameters) {
  SamplingSettings settings{.temperature = parameters.number("temperature", 0, 100),
                            .top_k = parameters.whole("top_k", -1, INT32_MAX),
                            .top_p = parameters.number("top_p", 0, 1),
                            .min_p = parameters.number("min_p", 0, 1),
                            .repetition_penalty = parameters.number("repetition_penalty", 0.01, 100)};
  if (settings.top_k == -1) settings.top_k = 0;
  return settings;
}

// The defaults are OpenAI's, not the command line's.
SamplingOptions read_sampling(Parameters& parameters) {
  return {.temperature = 1,
          .top_p = 1,
          .presence_penalty = parameters.number("presence_penalty", -2, 2).value_or(0),
          .frequency_penalty = parameters.number("frequency_penalty", -2, 2).value_or(0),
          .logit_bias = read_logit_bias(parameters),
          .seed = read_seed(parameters)};
}

std::vector<std::string> read_stops(Parameters& parameters) {
  std::vector<std::string> stops;
  const Json* given = parameters.find("stop");
  if (given == nullptr) return stops;
  const std::string wanted = fmt::format("up to {} strings of 1 to {} bytes", kMaxStops, kMaxStopBytes);
  if (given->is_object() || given->size() > kMaxStops) parameters.reject("stop", wanted, *given);
  for (const Json& stop : *given) {  // a lone string is a list of itself
    if (stop.is_string()) stops.push_back(stop.get<std::string>());
    if (!stop.is_string() || stops.back().empty() || stops.back().size() > kMaxStopBytes)
      parameters.reject("stop", wanted, stop);
  }
  return stops;
}

void read_streaming(Parameters& parameters, ApiRequest& request) {
  request.stream = parameters.flag("stream").value_or(false);
  const Json* object = parameters.find("stream_options", &Json::is_object, "an object");
  if (object == nullptr) return;
  if (!request.stream) parameters.refuse("stream_options", "needs \"stream\" to be true", "invalid_value");
  Parameters options(*object, "stream_options.");
  request.include_usage = options.flag("include_usage").value_or(false);
  options.allow_only("include_obfuscation", {false});
  options.check_all_asked_for();
}

// A tool goes to the template as it is, so its other keys are the template's to use.
std::string read_tool_name(const Json& object, const std::string& place) {
  Parameters tool(object, place + ".");
  tool.allow_only("type", {"function"});
  Parameters function(tool.require("function"), place + ".function.");
  function.allow_only("strict", {false});
  const Json& name = function.require("name");
  if (!name.is_string() || name.get_ref<const std::string&>().empty())
    function.reject("name", "a string that is not empty", name);
  return name.get<std::string>();
}

void read_tools(Parameters& parameters, ApiRequest& request) {
  parameters.allow_only("tool_choice", {"auto", "none"});
  parameters.allow_only("parallel_tool_calls", {true});
  const Json* tools = parameters.find("tools", &Json::is_array, "a list");
  const Json* choice = parameters.find("tool_choice");
  if (tools == nullptr || tools->empty() || (choice != nullptr && *choice == "none")) return;
  for (size_t i = 0; i < tools->size(); ++i)
    request.tool_names.insert(read_tool_name((*tools)[i], fmt::format("tools[{}]", i)));
  request.tools = *tools;
}

void read_chat(Parameters& parameters, ApiRequest& request) {
  request.messages = parameters.require("messages");
  read_tools(parameters, request);

  GenerationRequest& generation = request.generation;
  if (const auto limit = parameters.whole("max_completion_tokens", 1, INT32_MAX)) {
    if (generation.max_tokens.value_or(*limit) != *limit)
      parameters.refuse("max_tokens", "differs from \"max_completion_tokens\": give one", "invalid_value");
    generation.max_tokens = limit;
  }
  const int64_t alternatives = parameters.whole("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (parameters.flag("logprobs").value_or(false)) {
    generation.logprobs = alternatives;
  } else if (alternatives > 0) {
    parameters.refuse("top_logprobs", "needs \"logprobs\" to be true", "invalid_value");
  }

  parameters.allow_only("response_format", {Json::object({{"type", "text"}})});
  parameters.allow_only("modalities", {Json::array({"text"})});
  parameters.allow_only("store", {false});
  parameters.allow_only("service_tier", {"auto", "default"});
  for (const char* key :
       {"audio", "function_call", "functions", "moderation", "prediction", "prompt_cache_options",
        "prompt_cache_retention", "reasoning_effort", "verbosity", "web_search_options"})
    parameters.allow_only(key);
  // Labels, which change no answer.
  parameters.find("metadata", &Json::is_object, "an object");
  for (const char* key : {"safety_identifier", "prompt_cache_key"})
    parameters.find(key, &Json::is_string, "a string");
}

void read_completions(Parameters& parameters, ApiRequest& request) {
  const auto add_prompt = [&](const Json& prompt) {
    constexpr const char* kWanted = "a string, a list of token ids, or a list of either";
    if (prompt.is_string()) {
      request.prompts.emplace_back(prompt.get<std::string>());
      return;
    }
    if (!prompt.is_array() || prompt.empty()) parameters.reject("prompt", kWanted, prompt);
    for (const Json& id : prompt) {
      if (!Parameters::is_whole(id, 0, INT32_MAX)) parameters.reject("prompt", kWanted, id);
    }
    request.prompts.emplace_back(prompt.get<std::vector<int32_t>>());
  };
  const Json& given = parameters.require("prompt");
  if (!given.is_array() || given.empty() || given.front().is_number()) {
    add_prompt(given);
  } else if (std::ssize(given) * request.n <= kMaxChoices) {
    for (const Json& prompt : given) add_prompt(prompt);
  } else {
    parameters.refuse("prompt",
                      fmt::format("has {} prompts, which with n = {} are more than {} choices", given.size(),
                                  request.n, kMaxChoices),
                      "invalid_value");
  }
  request.generation.logprobs = parameters.whole("logprobs", 0, kMaxTopLogprobs);
  parameters.allow_only("best_of", {request.n});
  parameters.allow_only("echo", {false});
  parameters.allow_only("suffix", {""});
}

Json parse_body(std::string_view body) {
  try {
    Json object = parse_json(body, "the request's body");
    if (!object.is_object()) fail("the request's body must be a JSON object, got {}", object.type_name());
    return object;
  } catch (const Error& error) {
    throw HttpError(400, error.what(), "invalid_json");
  }
}

}  // namespace

ApiRequest parse_request(Endpoint endpoint, std::string_view body) {
  const Json object = parse_body(body);
  Parameters parameters(object, "");
  ApiRequest request{.endpoint = endpoint};
  if (const Json* model = parameters.find("model", &Json::is_string, "a string"))
    request.model = model->get<std::string>();
  request.n = parameters.whole("n", 1, kMaxChoices).value_or(1);
  request.generation.max_tokens = parameters.whole("max_tokens", 1, INT32_MAX);
  request.settings = read_settings(parameters);
  request.generation.sampling = request.settings.over(read_sampling(parameters));
  request.generation.stop = read_stops(parameters);
  read_streaming(parameters, request);
  parameters.find("user", &Json::is_string, "a string");  // a label
  if (endpoint == Endpoint::kChat) {
    read_chat(parameters, request);
  } else {
    read_completions(parameters, request);
  }
  parameters.check_all_asked_for();
  return request;
}

}  // namespace temper::server
