#include "server/api.h"

#include <algorithm>
#include <ctime>
#include <mutex>
#include <utility>

#include "base/quote.h"
#include "base/random.h"
#include "server/api_answer.h"
#include "text/tokenizer/tokenizer.h"

namespace temper::server {
namespace {

constexpr int64_t kDefaultCompletionTokens = 16;  // OpenAI's
// In an answer that is not streamed, and so is held whole, at some hundred bytes each.
constexpr int64_t kMaxGatheredLogprobs = 200'000;
// Parsing and tokenising take some fifty times a body's size, so those above this take turns.
constexpr int64_t kLargeBodyBytes = 64 * kKiB;
// How soon a client that leaves is noticed while no token comes.
constexpr std::chrono::milliseconds kClientCheckPeriod{50};

// action(), where an Error is the fault of the request's parameter `param`.
template <class Action>
auto blaming(const char* param, Action action) {
  try {
    return action();
  } catch (const RequestTooLong& error) {
    throw HttpError(400, error.what(), "context_length_exceeded", param);
  } catch (const Error& error) {
    throw HttpError(400, error.what(), "invalid_value", param);
  }
}

// As in training. Only if the template has no place for a developer's message does it become the system's.
std::vector<int32_t> chat_prompt(const TextCodec& codec, const ApiRequest& request) {
  try {
    return codec.encode_chat_prompt(request.messages, request.tools);
  } catch (const Error&) {
    Json messages = request.messages;
    for (Json& message : messages) {
      if (message.contains("role") && message["role"] == "developer") message["role"] = "system";
    }
    if (messages == request.messages) throw;
    return codec.encode_chat_prompt(messages, request.tools);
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

// Hands each of the job's updates to `use`, for as long as the client is there.
void follow(EngineLoop::Job& job, Exchange& exchange, const std::function<void(EngineLoop::Update&)>& use) {
  while (!job.finished()) {
    exchange.check_connected();
    for (EngineLoop::Update& update : job.take(kClientCheckPeriod)) use(update);
  }
}

// The head waits for the first chunk, so that a failure until then has its own status.
void stream_answer(EngineLoop::Job& job, ApiAnswer& answer, bool include_usage, Exchange& exchange) {
  bool begun = false;
  const auto send = [&](const std::string& data) {
    if (!std::exchange(begun, true)) exchange.begin_stream("text/event-stream");
    exchange.write("data: " + data + "\n\n");
  };
  try {
    follow(job, exchange, [&](EngineLoop::Update& update) {
      for (const Json& chunk : answer.chunks(update.choice, std::move(update.event))) send(to_text(chunk));
    });
  } catch (const HttpError& error) {
    if (!begun) throw;
    return send(to_text(error_object(error)));
  }
  if (include_usage) send(to_text(answer.usage_chunk()));
  send("[DONE]");
}

Json health_of(const Load& load) {
  return {{"status", "ok"},
          {"running", load.running},
          {"waiting", load.waiting},
          {"generated_tokens", load.generated_tokens}};
}

class Api {
 public:
  Api(EngineLoop& loop, std::vector<ServedModel> models) : loop_(loop), models_(std::move(models)) {}

  Json health() const { return health_of(loop_.load()); }

  Json model_object(const std::string& name) const {
    return {{"id", find_model(name).name},
            {"object", "model"},
            {"created", started_},
            {"owned_by", "temper"},
            {"max_model_len", loop_.engine().limits().context}};
  }

  Json model_list() const {
    Json data = Json::array();
    for (const ServedModel& model : models_) data.push_back(model_object(model.name));
    return {{"object", "list"}, {"data", std::move(data)}};
  }

  void complete(Endpoint endpoint, Exchange& exchange) const {
    auto [request, choices] = read_request(endpoint, exchange);
    EngineLoop::Job job(loop_, std::move(choices));
    const TextCodec& codec = *request.generation.codec;
    ApiAnswer answer(request, codec, request.tools.is_null() ? std::nullopt : call_syntax(codec));
    if (request.stream) return stream_answer(job, answer, request.include_usage, exchange);
    follow(job, exchange,
           [&](EngineLoop::Update& update) { answer.gather(update.choice, std::move(update.event)); });
    exchange.respond(json_response(answer.whole()));
  }

 private:
  std::pair<ApiRequest, std::vector<GenerationRequest>> read_request(Endpoint endpoint,
                                                                     Exchange& exchange) const {
    const std::string body = exchange.read_body(kMaxBodyBytes);
    std::unique_lock turn(large_bodies_, std::defer_lock);
    if (std::ssize(body) > kLargeBodyBytes) {
      turn.lock();
      exchange.check_connected();
    }
    ApiRequest request = parse_request(endpoint, body);
    if (!request.model) request.model = models_.front().name;
    const ServedModel& model = find_model(*request.model);
    request.generation.adapter = model.adapter;
    request.generation.codec = model.codec.get();
    request.generation.sampling = request.settings.over(model.sampling.over(request.generation.sampling));
    std::vector<GenerationRequest> choices = choices_of(request);
    return {std::move(request), std::move(choices)};
  }

  // Not at the start, where the codec's line about a template without tools would concern nobody.
  const std::optional<CallSyntax>& call_syntax(const TextCodec& codec) const {
    const std::lock_guard lock(learning_);
    const auto [entry, is_new] = call_syntaxes_.try_emplace(&codec);
    if (is_new) entry->second = learn_call_syntax(codec);
    return entry->second;
  }

  const ServedModel& find_model(const std::string& name) const {
    std::string known;
    for (const ServedModel& model : models_) {
      if (model.name == name) return model;
      known += (known.empty() ? "" : ", ") + to_text(model.name);
    }
    throw HttpError(404, fmt::format("there is no model {}; this server has {}", quote(name), known),
                    "model_not_found", "model");
  }

  GenerationRequest checked_choice(const ApiRequest& request, size_t prompt) const {
    const bool chat = request.endpoint == Endpoint::kChat;
    GenerationRequest choice = request.generation;
    auto biases = std::exchange(choice.sampling.logit_bias, {});  // so that each fault has its own name
    blaming(chat ? "messages" : "prompt", [&] {
      if (chat) {
        choice.prompt = chat_prompt(*choice.codec, request);
      } else {
        set_prompt(choice, *choice.codec, request.prompts[prompt]);
      }
      loop_.engine().check(choice);
    });
    choice.sampling.logit_bias = std::move(biases);
    blaming("logit_bias", [&] { loop_.engine().check(choice); });

    const int64_t context = loop_.engine().limits().context;
    const int64_t room = context - std::ssize(choice.prompt);
    if (choice.max_tokens > room) {
      throw HttpError(
          400,
          fmt::format("the prompt has {} tokens and the answer may have {}, but the context holds {}",
                      choice.prompt.size(), *choice.max_tokens, context),
          "context_length_exceeded", "max_tokens");
    }
    if (!choice.max_tokens) choice.max_tokens = chat ? room : std::min(room, kDefaultCompletionTokens);
    return choice;
  }

  std::vector<GenerationRequest> choices_of(const ApiRequest& request) const {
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

  EngineLoop& loop_;
  std::vector<ServedModel> models_;
  mutable std::mutex large_bodies_;
  mutable std::mutex learning_;
  mutable std::map<const TextCodec*, std::optional<CallSyntax>> call_syntaxes_;
  int64_t started_ = std::time(nullptr);
};

}  // namespace

void add_api_routes(Router& router, EngineLoop& loop, std::vector<ServedModel> models) {
  const auto api = std::make_shared<const Api>(loop, std::move(models));
  using Rest = const std::string&;
  router.add({.method = "GET",
              .path = "/health",
              .handle = [api](Exchange& exchange, Rest) { exchange.respond(json_response(api->health())); },
              .needs_key = false});
  router.add({"GET", "/v1/models",
              [api](Exchange& exchange, Rest) { exchange.respond(json_response(api->model_list())); }});
  router.add({"GET", "/v1/models/*", [api](Exchange& exchange, Rest name) {
                exchange.respond(json_response(api->model_object(name)));
              }});
  router.add({"POST", "/v1/chat/completions",
              [api](Exchange& exchange, Rest) { api->complete(Endpoint::kChat, exchange); }});
  router.add({"POST", "/v1/completions",
              [api](Exchange& exchange, Rest) { api->complete(Endpoint::kCompletions, exchange); }});
}

void add_api_routes_without_model(Router& router) {
  const auto answer = [](const Json& body) {
    return [response = json_response(body)](Exchange& exchange, const std::string&) {
      exchange.respond(response);
    };
  };
  const auto refuse = [](Exchange&, const std::string&) {
    throw HttpError(404, "this server has no model: start it as `temper serve MODEL`", "model_not_found",
                    "model");
  };
  router.add({"GET", "/health", answer(health_of({})), false});
  router.add({"GET", "/v1/models", answer({{"object", "list"}, {"data", Json::array()}})});
  router.add({"GET", "/v1/models/*", refuse});
  router.add({"POST", "/v1/chat/completions", refuse});
  router.add({"POST", "/v1/completions", refuse});
}

}  // namespace temper::server
