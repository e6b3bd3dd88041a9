#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>

#include "server/http/server.h"
#include "web/queue.h"

namespace temper::web {

constexpr std::chrono::minutes kChatIdleTime{5};

// One run at a time, loaded on demand by a `temper serve` of its own. Ending that process frees all of its
// memory, even in the middle of a download or an answer.
class ChatHost {
 public:
  ChatHost(const Workspace& workspace, CommandMaker command)
      : workspace_(workspace), command_(std::move(command)) {}

  // Passes the exchange's body on to `route`, such as "/v1/completions", and the answer back. `adapter` is as
  // in tune_name().
  void relay(const std::string& run, const std::string& adapter, const std::string& device,
             const std::string& route, server::Exchange& exchange, const CancelCheck& cancel_check);

  // Only if the run is loaded on `device`, unless that is empty.
  void unload(const std::string& device = "");
  void unload_if_idle();

 private:
  struct Session;
  std::shared_ptr<Session> session_for(const std::string& run, const std::string& adapter,
                                       const std::string& device);

  const Workspace& workspace_;
  CommandMaker command_;
  std::mutex mutex_;
  std::shared_ptr<Session> session_;
  std::chrono::steady_clock::time_point last_use_;
};

}  // namespace temper::web
