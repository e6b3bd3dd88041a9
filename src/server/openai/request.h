#pragma once

#include "server/request.h"

namespace temper::server {

// The body of a request to /v1/chat/completions or /v1/completions. Errors are those of read_request().
ApiRequest parse_request(Endpoint endpoint, std::string_view body);

}  // namespace temper::server
