#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/json_fwd.h"

namespace temper {

// Typed access to a settings object, with errors that name the file and the key. Null counts as absent, and
// a key without a default is required.
class JsonFields {
 public:
  JsonFields(const Json& object, std::string source) : object_(&object), source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  const Json* find(const char* key) const;
  std::optional<JsonFields> object(const char* key) const;

  int64_t count(const char* key, std::optional<int64_t> otherwise = {}) const;  // 1 to 2^30
  double positive(const char* key, std::optional<double> otherwise = {}) const;
  bool flag(const char* key, bool otherwise) const;
  std::string text(const char* key, std::optional<std::string> otherwise = {}) const;

  // For a setting that would change the result and that Temper lacks: it must be absent or `supported`.
  void require(const char* key, const Json& supported) const;
  [[noreturn]] void reject(const char* key, std::string_view wanted) const;

 private:
  const Json* object_;
  std::string source_;
};

}  // namespace temper
