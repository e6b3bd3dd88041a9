#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#if __has_include(<rapidcheck.h>)
#include <rapidcheck.h>
#endif

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace temper {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A file under tests/fixtures, or under $TEMPER_FIXTURES where the tests were built on another machine.
Path fixture(std::string_view name);

// The message of the Error that `action` throws. The test fails if it throws none, or one of several lines.
std::string error_of(const std::function<void()>& action);

class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const Path& path() const { return path_; }
  Path write(std::string_view name, std::string_view bytes) const;

 private:
  Path path_;
};

// Sets an environment variable, or with nullopt removes it, until the end of the scope.
class ScopedEnvironment {
 public:
  ScopedEnvironment(const char* name, const std::optional<std::string>& value);
  ~ScopedEnvironment();
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace temper
