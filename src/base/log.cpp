#include "base/log.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <mutex>
#include <optional>

#include "base/held_log.h"
#include "base/log_entry.h"
#include "base/stopwatch.h"

namespace temper {
namespace {

std::mutex log_mutex;
bool progress_on_screen = false;
std::optional<Stopwatch> since_progress;
LogFilter::Shows log_filter;

// A line that does not stay is overwritten by the next.
void put(const LogEntry& entry, bool stays) {
  if (log_filter && !log_filter(entry.level, entry.message)) return;
  const std::string line = (progress_on_screen ? "\r\x1b[K" : "") + entry.line() + (stays ? "\n" : "");
  std::fwrite(line.data(), 1, line.size(), stderr);
  progress_on_screen = !stays;
}

}  // namespace

LogFilter::LogFilter(Shows shows) {
  const std::scoped_lock lock(log_mutex);
  outer_ = std::exchange(log_filter, std::move(shows));
}

LogFilter::~LogFilter() {
  const std::scoped_lock lock(log_mutex);
  log_filter = std::move(outer_);
}

void log_entry(const LogEntry& entry) {
  const std::scoped_lock lock(log_mutex);
  put(entry, true);
}

void log_line(std::string_view message, LogLevel level) {
  if (!HeldLog::hold(message, level, nullptr)) log_entry({level, std::string(message)});
}

void show_progress(std::string_view message, bool last) {
  const std::scoped_lock lock(log_mutex);
  const bool terminal = isatty(STDERR_FILENO) != 0;
  if (!last && since_progress && since_progress->seconds() < (terminal ? 0.1 : 5.0)) return;
  put({LogLevel::kProgress, std::string(message)}, last || !terminal);
  since_progress = last ? std::nullopt : std::optional(Stopwatch());
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : value < 100 ? 1 : 0, kUnits[unit]);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace temper
