#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace temper {

// What a program can act on; the message is for people, and nothing parses it. The names that cross
// processes are in base/error_json.cpp, and docs/commands.md lists them.
enum class ErrorCode {
  kFailed,       // whatever has no code of its own
  kUsage,        // the command is wrong, whatever the files hold
  kNotFound,     // a file, a model or a device
  kOutOfMemory,  // the work does not fit the device or the host
  kTooLong,      // a prompt and its answer do not fit the context
  kNotFinite,    // a loss, a gradient or a model's output
  kNetwork,      // trying again later may help
  kInternal,     // a bug in Temper
};

// Something a user can cause and mend. The message is one line: where, what was wanted and what came.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message) : std::runtime_error(message) {}
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_ = ErrorCode::kFailed;
};

class UsageError : public Error {
 public:
  explicit UsageError(const std::string& message) : Error(ErrorCode::kUsage, message) {}
};

// Any exception as the user is told of it: std::bad_alloc is kOutOfMemory, and a logic error kInternal.
Error as_error(const std::exception& exception);

// These three are not inline, so that the code to throw is not compiled again for each call.
[[noreturn]] void throw_error(ErrorCode code, const std::string& message);
[[noreturn]] void throw_from(std::string_view source, const Error& error);  // "SOURCE: message", same code
[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw_error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ErrorCode::kFailed, fmt::format(format, std::forward<Args>(args)...));
}

// action(), with `source` put before the message of any Error. The code stays.
template <class Action>
auto naming(std::string_view source, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    throw_from(source, error);
  }
}

}  // namespace temper

// For our own bugs. It stays on in release builds, and throws: library code never aborts.
#define TEMPER_ASSERT(condition) \
  ((condition) ? void() : ::temper::assertion_failed(#condition, __FILE__, __LINE__))
