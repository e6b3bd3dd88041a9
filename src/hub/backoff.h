#pragma once

#include <cstdint>
#include <optional>

#include "hub/http.h"
#include "hub/settings.h"

namespace temper {

// The seconds that a reply's RateLimit and Retry-After headers ask a client to wait: the longer of the two.
std::optional<int64_t> requested_wait_s(const HttpReply& reply);

// The pauses between the attempts at one request.
class Backoff {
 public:
  explicit Backoff(const HubSettings& settings) : settings_(settings) {}

  // Waits for as long as the server asked, or else for twice as long as the last time. Throws a NetworkError
  // when it is time to give up.
  void wait_after(const NetworkError& error);
  void reset() { failures_ = requested_waits_ = 0; }

 private:
  const HubSettings& settings_;
  int failures_ = 0;
  int requested_waits_ = 0;
};

}  // namespace temper
