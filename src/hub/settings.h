#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "base/files.h"

namespace temper {

struct HubSettings {
  std::string endpoint;        // with no slash at the end
  std::string token;           // empty for none; never printed
  std::string token_variable;  // the token's source; empty for the stored token
  Path cache;
  bool offline = false;
  int64_t lookup_timeout_s = 10;                // for the answer to a question about a file
  int64_t download_timeout_s = 30;              // for a download that has stalled
  std::chrono::milliseconds retry_delay{1000};  // doubles with each failure in a row
  std::function<void(std::chrono::milliseconds)> sleep;

  // From the variables and the token file that huggingface_hub reads.
  static HubSettings from_environment();
};

}  // namespace temper
