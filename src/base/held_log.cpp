#include "base/held_log.h"

#include <algorithm>
#include <utility>

namespace temper {
namespace {

thread_local HeldLog* holding_log = nullptr;

}  // namespace

void log_once(std::atomic<bool>& told, std::string_view message, LogLevel level) {
  if (!told && !HeldLog::hold(message, level, &told) && !told.exchange(true)) log_line(message, level);
}

HeldLog::Scope::Scope(HeldLog* log) : outer_(std::exchange(holding_log, log)) {}

HeldLog::Scope::~Scope() { holding_log = outer_; }

bool HeldLog::hold(std::string_view message, LogLevel level, std::atomic<bool>* told) {
  if (holding_log == nullptr) return false;
  std::vector<Line>& lines = holding_log->lines_;
  if (told == nullptr || std::ranges::count(lines, told, &Line::told) == 0)
    lines.push_back({std::string(message), level, told});
  return true;
}

void HeldLog::release() {
  for (const Line& line : std::exchange(lines_, {}))
    line.told ? log_once(*line.told, line.message, line.level) : log_line(line.message, line.level);
}

}  // namespace temper
