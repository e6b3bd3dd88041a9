#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/integers.h"
#include "base/json_fwd.h"

namespace temper {

constexpr int kMaxJsonDepth = 128;
// The most keys in one object of a Json, whose objects take quadratic time to build.
constexpr int kMaxOrderedKeys = 20000;

// J is Json or SortedJson. A syntax error is reported as "SOURCE:LINE: ...", where `text` starts on
// `first_line` of `source`. A byte order mark is skipped.
template <class J = Json>
J parse_json(std::string_view text, std::string_view source, int64_t first_line = 1);

// Reads a file that must hold one JSON object.
template <class J = Json>
J read_json_object(const Path& path, int64_t max_bytes = 16 * kMiB);

// One line, or indented. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& value, int indent = -1);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace temper
