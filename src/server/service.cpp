#include "server/service.h"

#include <algorithm>
#include <utility>

#include "base/quote.h"
#include "base/random.h"
#include "text/chat/chat_renderer.h"

namespace temper::server {
namespace {

constexpr int64_t kDefaultCompletionTokens = 16;  // OpenAI's
// The most logprobs in an answer that is not streamed, and so is held whole. Each takes some 100 bytes.
constexpr int64_t kMaxGatheredLogprobs = 200'000;
// Parsing and tokenising take some fifty times a body's size, so larger bodies are read one at a time.
constexpr int64_t kLargeBodyBytes = 64 * kKiB;

// action(), where an Error is the fault of the request's parameter `param`.
template <class Action>
auto blaming(const char* param, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    const bool too_long = error.code() == ErrorCode::kTooLong;
    throw HttpError(400, error.what(), too_long ? "context_length_exceeded" : "invalid_value", param);
  }
}

// OpenAI's reasoning_effort as the template's variables. A template without levels only starts to think.
Json effort_kwargs(const ChatRenderer& renderer, const std::string& effort) {
  const bool has_levels = renderer.heeds("reasoning_effort"),
             has_switch = renderer.thinking_switch().exists();
  if (effort == "none" && has_levels && !has_switch)
    fail("this model's chat template cannot turn thinking off");
  if (effort != "none" && !has_levels && !has_switch)
    fail("this model's chat template has no setting for thinking");
  Json kwargs = {{kEnableThinking, effort != "none"}};
  if (effort != "none" && has_levels) kwargs["reasoning_effort"] = effort;
  return kwargs;
}

Json kwargs_of(const TextCodec& codec, const ApiRequest& request) {
  Json kwargs = Json::object();
  if (request.reasoning_effort && codec.has_chat_template()) {
    kwargs = blaming("reasoning_effort", [&] {
      return effort_kwargs(codec.renderer(!request.tools.is_null()), *request.reasoning_effort);
    });
  }
  kwargs.update(request.template_kwargs);
  return kwargs;
}

// A developer's message becomes a system message only if the template refuses it, as in training.
std::vector<int32_t> chat_prompt(const TextCodec& codec, const ApiRequest& request, const Json& kwargs) {
  try {
    return codec.encode_chat_prompt(request.messages, request.tools, kwargs);
  } catch (const Error&) {
    Json messages = request.messages;
    for (Json& message : messages) {
      if (message.contains("role") && message["role"] == "developer") message["role"] = "system";
    }
    if (messages == request.messages) throw;
    return codec.encode_chat_prompt(messages, request.tools, kwargs);
  }
}

void set_prompt(GenerationRequest& generation, const TextCodec& codec, const Prompt& prompt) {
  if (const auto* text = std::get_if<std::string>(&prompt)) {
    generation.prompt = codec.encode_raw_prompt(*text);
    generation.continues_text = !text->empty();
  } else {
    generation.prompt = std::get<1>(prompt);
    generation.continues_text = !std::all_of(generation.prompt.begin(), generation.prompt.end(),
                                             [&](int32_t id) { return codec.tokenizer().is_special(id); });
  }
}

}  // namespace

EngineLoop::Job Service::submit(Exchange& exchange, const std::function<ApiRequest(std::string_view)>& parse,
                                ApiRequest& request) const {
  require_model();
  const std::string body = exchange.read_body(kMaxBodyBytes);
  std::unique_lock turn(large_bodies_, std::defer_lock);
  if (std::ssize(body) > kLargeBodyBytes) {
    turn.lock();
    exchange.check_connected();
  }
  request = parse(body);
  if (!request.model) request.model = models_.front().name;
  const ServedModel& model = find_model(*request.model);
  request.generation.adapter = model.adapter;
  request.generation.codec = model.codec.get();
  request.generation.sampling = request.settings.over(model.sampling.over(request.generation.sampling));
  return {*loop_, choices_of(request)};
}

void Service::require_model() const {
  if (!models_.empty()) return;
  throw HttpError(404, "this server has no model: start it as `temper serve MODEL`", "model_not_found",
                  "model");
}

const ServedModel& Service::find_model(const std::string& name) const {
  require_model();
  std::string known;
  for (const ServedModel& model : models_) {
    if (model.name == name) return model;
    known += (known.empty() ? "" : ", ") + to_text(model.name);
  }
  throw HttpError(404, fmt::format("there is no model {}; this server has {}", quote(name), known),
                  "model_not_found", "model");
}

GenerationRequest Service::checked_choice(const ApiRequest& request, size_t prompt) const {
  const bool chat = request.endpoint == Endpoint::kChat;
  GenerationRequest choice = request.generation;
  auto biases = std::exchange(choice.sampling.logit_bias, {});  // so that each fault has its own name
  const Json kwargs = kwargs_of(*choice.codec, request);
  blaming(chat ? "messages" : "prompt", [&] {
    if (chat) {
      choice.prompt = chat_prompt(*choice.codec, request, kwargs);
      choice.is_chat = true;
      choice.tools = std::make_shared<const Json>(request.tools);
      choice.codec->answer_syntax(
          !request.tools.is_null());  // so that the engine does not wait while it is learnt
    } else {
      set_prompt(choice, *choice.codec, request.prompts[prompt]);
    }
    loop_->engine().check(choice);
  });
  choice.sampling.logit_bias = std::move(biases);
  blaming("logit_bias", [&] { loop_->engine().check(choice); });

  const int64_t room = context() - std::ssize(choice.prompt);
  if (choice.max_tokens > room) {
    throw HttpError(
        400,
        fmt::format("the prompt has {} tokens and the answer may have {}, but the context holds {}",
                    choice.prompt.size(), *choice.max_tokens, context()),
        "context_length_exceeded", "max_tokens");
  }
  if (!choice.max_tokens) choice.max_tokens = chat ? room : std::min(room, kDefaultCompletionTokens);
  return choice;
}

std::vector<GenerationRequest> Service::choices_of(const ApiRequest& request) const {
  std::vector<GenerationRequest> choices;
  int64_t logprobs = 0;
  for (size_t prompt = 0; prompt < std::max<size_t>(request.prompts.size(), 1); ++prompt) {
    GenerationRequest choice = checked_choice(request, prompt);
    if (choice.logprobs) logprobs += request.n * *choice.max_tokens * (1 + *choice.logprobs);
    // The first choice has the seed itself, and so equals the command line's answer.
    Random seeds(choice.sampling.seed);
    for (int64_t i = 0; i < request.n; ++i) {
      choices.push_back(choice);
      choice.sampling.seed = seeds.next();
    }
  }
  if (!request.stream && logprobs > kMaxGatheredLogprobs) {
    throw HttpError(400,
                    fmt::format("the answer could hold {} logprobs, and more than {} must be streamed: set "
                                "\"stream\", or lower \"max_tokens\"",
                                logprobs, kMaxGatheredLogprobs),
                    "invalid_value", "logprobs");
  }
  return choices;
}

}  // namespace temper::server
