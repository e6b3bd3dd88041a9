#pragma once

#include <memory>

#include "server/http/router.h"
#include "server/service.h"

namespace temper::server {

// Adds /v1/models, /v1/chat/completions, /v1/completions and /health.
void add_openai_routes(Router& router, const std::shared_ptr<const Service>& service);

}  // namespace temper::server
