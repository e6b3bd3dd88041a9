#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "infer/text/sampling_settings.h"
#include "server/engine_loop.h"
#include "server/router.h"
#include "text/chat/codec.h"

namespace temper::server {

// What a request's "model" may name.
struct ServedModel {
  std::string name;
  std::optional<size_t> adapter;  // as in GenerationRequest
  std::shared_ptr<const TextCodec> codec;
  SamplingSettings sampling;  // for requests that do not state their own
};

// Adds OpenAI's routes, and /health. The first model answers a request that names none. The loop must outlive
// the router's use.
void add_api_routes(Router& router, EngineLoop& loop, std::vector<ServedModel> models);

// The same routes, for a server that has no model.
void add_api_routes_without_model(Router& router);

}  // namespace temper::server
