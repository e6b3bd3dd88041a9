#pragma once

#include <optional>

#include "text/jinja/value.h"

// Values as text. Strings keep their marks, escapes included; quotes, brackets and numbers have none.
namespace temper::jinja {

Str to_str(Arena& arena, const Value& value);  // Python's str()

// The options of Python's json.dumps().
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Str> indent;
  Str item_separator;
  Str key_separator;
};
Str to_json(Arena& arena, const Value& value, const JsonStyle& style);

Str format_percent(Arena& arena, const Str& format, const List& values);                    // format % values
Str format_braces(Arena& arena, const Str& format, const List& values, const Dict& named);  // str.format()

}  // namespace temper::jinja
