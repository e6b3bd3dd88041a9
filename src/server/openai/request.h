#pragma once

#include "server/request.h"

namespace temper::server {

// The body of a request to /v1/chat/completions or /v1/completions. Whatever is wrong, unknown or
// unsupported is an HttpError of status 400 that names the parameter.
ApiRequest parse_request(Endpoint endpoint, std::string_view body);

}  // namespace temper::server
