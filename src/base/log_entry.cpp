#include "base/log_entry.h"

#include <algorithm>

#include "base/quote.h"

namespace temper {
namespace {

struct LevelName {
  LogLevel level;
  const char* name;
  std::string_view label;  // before the message, in the text form
};

constexpr LevelName kLevelNames[] = {{LogLevel::kError, "error", "error: "},
                                     {LogLevel::kWarning, "warning", "warning: "},
                                     {LogLevel::kInfo, "info", ""},
                                     {LogLevel::kProgress, "progress", ""}};

const LevelName& level_name(LogLevel level) {
  return *std::ranges::find(kLevelNames, level, &LevelName::level);
}

}  // namespace

LogEntry LogEntry::parse(std::string_view line) {
  Json entry = Json::parse(line, nullptr, false);
  if (entry.is_object() && entry["message"].is_string()) {
    for (const LevelName& each : kLevelNames) {
      if (entry["level"] == each.name)
        return {each.level, entry["message"].get<std::string>(), entry["event"]};
    }
  }
  const LevelName& labelled =
      *std::ranges::find_if(kLevelNames, [&](const LevelName& each) { return line.starts_with(each.label); });
  return {labelled.level, std::string(line.substr(labelled.label.size()))};
}

std::string LogEntry::text() const { return std::string(level_name(level).label) + message; }

Json LogEntry::json() const {
  Json entry{{"level", level_name(level).name}, {"message", message}};
  if (!event.is_null()) entry["event"] = event;
  return entry;
}

std::string LogEntry::line() const {
  const LogEntry escaped{level, escape_controls(message), event};
  return environment(kLogFormatVariable) == "json" ? to_text(escaped.json()) : escaped.text();
}

}  // namespace temper
