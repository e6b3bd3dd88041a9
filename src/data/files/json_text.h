#pragma once

#include <cstdint>
#include <string_view>

#include "base/json_fwd.h"
#include "data/files/field_names.h"

// JSON as people and Python write it: also with single quotes, True, False, None and NaN, tuples, numpy's
// arrays, // comments and a comma after the last item.
namespace temper {

// Errors are as parse_json()'s. A field or a part of a message that is given twice is an Error too. A
// fraction that is a value of the outermost object becomes its text as written, so that 1.50 stays 1.50.
Json parse_loose_json(std::string_view text, std::string_view source, int64_t line, const ColumnMap& columns);

// Finds where a value ends by its brackets and quotes alone, in text that comes in parts.
class ValueScanner {
 public:
  // How many of `bytes` belong to the value.
  size_t scan(std::string_view bytes);
  bool done() const { return done_; }

 private:
  int64_t depth_ = 0;
  char closer_ = '\0';  // of the string or comment that is open
  char previous_ = '\0';
  bool done_ = false;
};

inline bool starts_with_comment(std::string_view text) {
  return text.starts_with("//") || text.starts_with('#');
}

}  // namespace temper
