#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

// Everything here goes to standard error; standard output is for results. A line may quote users' text, so
// its control characters are escaped.
namespace temper {

void log_line(std::string_view text);

template <class... Args>
void inform(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  log_line("warning: " + fmt::format(format, std::forward<Args>(args)...));
}

// A terminal shows one line that is rewritten in place; a file gets a line every few seconds.
// The `last` line of a task is always shown, and stays.
void show_progress(std::string_view text, bool last = false);

std::string format_bytes(int64_t bytes);      // "1.50 GiB"
std::string format_duration(double seconds);  // "2:05", "1:02:05"

}  // namespace temper
