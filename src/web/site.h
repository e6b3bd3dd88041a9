#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "backend/devices/devices.h"
#include "base/files.h"
#include "server/http/router.h"

// The web page, as docs/web.md describes it.
namespace temper::web {

struct SiteOptions {
  std::optional<Path> workspace;  // without one, the page has only the devices and the server's own models
  std::string model;              // the server's own base, as ModelSource::name, or empty
  std::string base_name;          // what OpenAI's API calls that base
  bool has_chat_template = false;
  std::map<std::string, std::string> system_messages;  // of the server's own models, by their names
  DeviceOptions device;                                // for the commands that it runs
};

// Adds the page to `router`, serves all of its routes and works through the queue, until `work` returns or
// throws. Requests that wait for a command then give up, and the router must not be used again. Runs and
// exports go on.
void serve_site(server::HttpServer& http, server::Router& router, const SiteOptions& options,
                const std::function<void()>& work);

}  // namespace temper::web
