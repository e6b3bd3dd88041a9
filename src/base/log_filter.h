#pragma once

#include <functional>
#include <string_view>

#include "base/log.h"

namespace temper {

// While a LogFilter lives, an entry of the log is written only if `shows` says so. `shows` is called by one
// thread at a time, and must not log.
class LogFilter {
 public:
  using Shows = std::function<bool(LogLevel level, std::string_view message)>;

  explicit LogFilter(Shows shows);
  ~LogFilter();
  LogFilter(const LogFilter&) = delete;
  LogFilter& operator=(const LogFilter&) = delete;

 private:
  Shows outer_;
};

}  // namespace temper
