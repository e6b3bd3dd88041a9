#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "base/log.h"

// The two forms of a line of the log: text such as "warning: MESSAGE", and JSON {"level", "message"}.
namespace temper {

constexpr const char* kLogFormatVariable = "TEMPER_LOG";

struct LogEntry {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
  LogLevel level = LogLevel::kInfo;
  std::string message;
  // What a parent process needs of the message, as data. Only the JSON form has it.
  Json event;

  // Reads a line of either form. Whatever else a process writes, such as a GPU driver's remark, is kInfo.
  static LogEntry parse(std::string_view line);

  std::string text() const;
  Json json() const;
  // In the form that TEMPER_LOG asks for, with control characters escaped and no line break at the end.
  std::string line() const;
};

void log_entry(const LogEntry& entry);

}  // namespace temper
