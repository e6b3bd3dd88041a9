#include "server/openai/routes.h"

#include <ctime>
#include <utility>

#include "server/openai/answer.h"

namespace temper::server {
namespace {

// The response's head waits for the first chunk, so that a failure until then has its own status.
void stream_answer(EngineLoop::Job& job, ApiAnswer& answer, bool include_usage, Exchange& exchange) {
  bool begun = false;
  const auto send = [&](const std::string& data) {
    if (!std::exchange(begun, true)) exchange.begin_stream("text/event-stream");
    exchange.write("data: " + data + "\n\n");
  };
  try {
    job.follow(exchange, [&](EngineLoop::Update& update) {
      for (const Json& chunk : answer.chunks(update.choice, std::move(update.event))) send(to_text(chunk));
    });
  } catch (const HttpError& error) {
    if (!begun) throw;
    return send(to_text(error_object(error)));
  }
  if (include_usage) send(to_text(answer.usage_chunk()));
  send("[DONE]");
}

void complete(const Service& service, Endpoint endpoint, Exchange& exchange) {
  ApiRequest request;
  EngineLoop::Job job =
      service.submit(exchange, [&](std::string_view body) { return parse_request(endpoint, body); }, request);
  ApiAnswer answer(request, *request.generation.codec);
  if (request.stream) return stream_answer(job, answer, request.include_usage, exchange);
  job.follow(exchange,
             [&](EngineLoop::Update& update) { answer.gather(update.choice, std::move(update.event)); });
  exchange.respond(json_response(answer.whole()));
}

}  // namespace

void add_openai_routes(Router& router, const std::shared_ptr<const Service>& service) {
  using Rest = const std::string&;
  const auto health = [service](Exchange& exchange, Rest) {
    const Load load = service->load();
    exchange.respond(json_response({{"status", "ok"},
                                    {"running", load.running},
                                    {"waiting", load.waiting},
                                    {"generated_tokens", load.generated_tokens}}));
  };
  const auto describe = [service, started = std::time(nullptr)](const ServedModel& model) {
    return Json{{"id", model.name},
                {"object", "model"},
                {"created", started},
                {"owned_by", "temper"},
                {"max_model_len", service->context()}};
  };
  const auto list_models = [=](Exchange& exchange, Rest) {
    Json data = Json::array();
    for (const ServedModel& model : service->models()) data.push_back(describe(model));
    exchange.respond(json_response({{"object", "list"}, {"data", std::move(data)}}));
  };
  const auto get_model = [=](Exchange& exchange, Rest name) {
    exchange.respond(json_response(describe(service->find_model(name))));
  };
  const auto completing = [&](Endpoint endpoint) {
    return [=](Exchange& exchange, Rest) { complete(*service, endpoint, exchange); };
  };
  router.add({.method = "GET", .path = "/health", .handle = health, .needs_key = false});
  router.add({"GET", "/v1/models", list_models});
  router.add({"GET", "/v1/models/*", get_model});
  router.add({"POST", "/v1/chat/completions", completing(Endpoint::kChat)});
  router.add({"POST", "/v1/completions", completing(Endpoint::kCompletions)});
}

}  // namespace temper::server
