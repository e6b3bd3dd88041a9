#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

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

class Site {
 public:
  // The Site must outlive the router's use.
  Site(server::Router& router, const SiteOptions& options);
  ~Site();

  // Works through the queue until `work` returns or throws. Requests that wait for a command then give up.
  // Runs and exports go on.
  void run_during(const std::function<void()>& work);

 private:
  class Routes;
  std::unique_ptr<Routes> routes_;
};

}  // namespace temper::web
