#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/json_fwd.h"

namespace temper {

// A key that JsonFields refuses. The server turns it into the error of its API.
class FieldError : public Error {
 public:
  enum class Problem { kMissing, kInvalid, kUnsupportedKey, kUnsupportedValue, kUnknownKey };

  FieldError(const std::string& message, std::string path, Problem problem)
      : Error(message), path(std::move(path)), problem(problem) {}

  std::string path;  // such as "tools[0].function.name"
  Problem problem;
};

// Typed access to the keys of a JSON object, which must outlive the reader. Errors name the source and the
// key. Null counts as absent.
template <class J>
class BasicJsonFields {
 public:
  using Problem = FieldError::Problem;

  // `source` is a file's name, or empty. `prefix` goes before the keys in messages, as in "tools[0].".
  BasicJsonFields(const J& object, std::string source, std::string prefix = "")
      : object_(&object), source_(std::move(source)), prefix_(std::move(prefix)) {}

  // Reads a file that must hold one object, which the reader then owns.
  explicit BasicJsonFields(const Path& file);

  const std::string& source() const { return source_; }

  // Optional keys. An absent key gives null, nothing or an empty list.
  const J* find(const char* key) const;
  std::optional<BasicJsonFields> object(const char* key) const;
  const J& list(const char* key) const;
  std::vector<std::string> texts(const char* key) const;
  std::optional<std::string> optional_text(const char* key) const;
  std::optional<bool> flag(const char* key) const;
  std::optional<double> number(const char* key, double low, double high) const;
  std::optional<int64_t> whole(const char* key, int64_t low, int64_t high) const;  // takes 5.0 too

  // Keys that are required, unless a default is given.
  const J& at(const char* key) const;
  BasicJsonFields section(const char* key) const;  // an object
  int64_t count(const char* key, std::optional<int64_t> otherwise = {},
                int64_t most = 1 << 30) const;  // >= 1
  double positive(const char* key, std::optional<double> otherwise = {}) const;
  bool flag(const char* key, bool otherwise) const { return flag(key).value_or(otherwise); }
  std::string text(const char* key, std::optional<std::string> otherwise = {}) const;

  // For a setting that Temper lacks: the key must be absent, or have a value that asks for nothing.
  void require(const char* key, const J& supported) const;
  void allow_only(const char* key, const std::vector<J>& supported = {}) const;
  // The keys that no call on this reader has asked for.
  std::vector<std::string> unread_keys() const;
  void refuse_unknown_keys() const;  // the first of those

  // "KEY should be WANTED, but is VALUE". `value` is the part at fault, by default the key's whole value.
  [[noreturn]] void reject(const char* key, std::string_view wanted, const J* value = nullptr) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view reason,
                           Problem problem = Problem::kInvalid) const;

 private:
  std::shared_ptr<const J> owned_;
  const J* object_;
  std::string source_, prefix_;
  mutable std::vector<const J*> asked_;  // the values that find() has returned
};

using JsonFields = BasicJsonFields<Json>;
using SortedJsonFields = BasicJsonFields<SortedJson>;

}  // namespace temper
