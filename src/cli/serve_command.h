#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "server/http.h"

namespace temper::cli {

struct ServeOptions {
  ModelOptions model;                 // without its adapter; it may have no name
  std::vector<std::string> adapters;  // NAME=DIR, or a DIR that goes on MODEL
  server::HttpOptions http;
  std::string api_key;
  std::string workspace;                // empty for the default
  std::vector<std::string> host_names;  // for the page
  bool for_page = false;                // as the child of another server: it ends with its input
  std::optional<int64_t> context;
  std::optional<int64_t> cache_tokens;
  int64_t streams = 32;
  std::optional<int64_t> max_queue;
};

int run_serve(const ServeOptions& options, bool json);

}  // namespace temper::cli
