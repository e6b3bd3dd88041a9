#include "base/json.h"

#include <algorithm>

#include "base/error.h"

namespace temper {
namespace {

int64_t line_at(std::string_view text, size_t offset, int64_t first_line) {
  const std::string_view before = text.substr(0, offset);
  return first_line + std::count(before.begin(), before.end(), '\n');
}

// The parser copes with any depth, but copying, comparing and printing a value recurse.
void check_limits(std::string_view text, std::string_view source, int64_t first_line, int64_t max_keys) {
  std::vector<int64_t> keys;  // of each open object or array
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      keys.push_back(0);
      if (keys.size() > kMaxJsonDepth) {
        fail("{}:{}: JSON is nested more than {} levels deep", source, line_at(text, i, first_line),
             kMaxJsonDepth);
      }
    } else if (!keys.empty() && (c == ']' || c == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && c == ':' && ++keys.back() > max_keys) {
      fail("{}:{}: a JSON object has more than {} keys", source, line_at(text, i, first_line), max_keys);
    }
  }
}

// The library's message, without its code, its own position and its quotation of the input.
std::string_view reason_of(const std::exception& error) {
  std::string_view reason = error.what();
  for (const std::string_view prefix_end : {"] ", " - "}) {
    if (const size_t at = reason.find(prefix_end); at < 150) reason.remove_prefix(at + prefix_end.size());
  }
  return reason.substr(0, std::min<size_t>(reason.find("; last read"), 160));
}

}  // namespace

template <class J>
J parse_json(std::string_view text, std::string_view source, int64_t first_line) {
  check_limits(text, source, first_line, std::is_same_v<J, Json> ? kMaxOrderedKeys : INT64_MAX);
  try {
    return J::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    const int64_t line = line_at(text, std::max<size_t>(error.byte, 1) - 1, first_line);
    fail("{}:{}: not valid JSON: {}", source, line, reason_of(error));
  } catch (const nlohmann::json::exception& error) {
    fail("{}:{}: not valid JSON: {}", source, first_line, reason_of(error));
  }
}

template <class J>
J read_json_object(const Path& path, int64_t max_bytes) {
  J value = parse_json<J>(read_file(path, max_bytes), path.string());
  if (!value.is_object()) fail("{}: expected a JSON object, found {}", path, value.type_name());
  return value;
}

template Json parse_json<Json>(std::string_view, std::string_view, int64_t);
template SortedJson parse_json<SortedJson>(std::string_view, std::string_view, int64_t);
template Json read_json_object<Json>(const Path&, int64_t);
template SortedJson read_json_object<SortedJson>(const Path&, int64_t);

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace temper
