#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string_view>
#include <utility>

namespace temper {

// Something a user can cause and mend. The message is one line: where, what was wanted and what came.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An Error in how a command was called, whatever the files hold.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// action(), with `source` put before the message of any Error.
template <class Action>
auto naming(std::string_view source, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
}

[[noreturn]] inline void assertion_failed(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("{}:{}: {} does not hold", file, line, condition));
}

}  // namespace temper

// For our own bugs. It stays on in release builds, and throws: library code never aborts.
#define TEMPER_ASSERT(condition) \
  ((condition) ? void() : ::temper::assertion_failed(#condition, __FILE__, __LINE__))
