#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

// The log goes to standard error; standard output is for results. With TEMPER_LOG=json, each entry is a line
// {"level", "message"}, for a parent process to read. A message may quote users' text, so its control
// characters are escaped.
#include "base/non_copyable.h"

namespace temper {

enum class LogLevel { kProgress, kInfo, kWarning, kError };

void log_line(std::string_view message, LogLevel level = LogLevel::kInfo);

template <class... Args>
void inform(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...), LogLevel::kWarning);
}

// A terminal shows one line that is rewritten in place; a file gets a line every few seconds.
// The `last` line of a task is always shown, and stays.
void show_progress(std::string_view message, bool last = false);

std::string format_bytes(int64_t bytes);      // "1.50 GiB"
std::string format_duration(double seconds);  // "2:05", "1:02:05"

// While a LogFilter lives, an entry of the log is written only if `shows` says so. `shows` is called by one
// thread at a time, and must not log.
class LogFilter : NonCopyable {
 public:
  using Shows = std::function<bool(LogLevel level, std::string_view message)>;

  explicit LogFilter(Shows shows);
  ~LogFilter();

 private:
  Shows outer_;
};

}  // namespace temper
