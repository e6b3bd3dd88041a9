#pragma once

#include <cstdint>
#include <string_view>

#include "base/json_fwd.h"
#include "data/files/field_names.h"
#include "text/files/loose_json.h"

namespace temper {

// A row or a field in strict_json()'s notation. Errors are as parse_json()'s. A field or a part of a message
// that is given twice is an Error too. A fraction that is a value of the outermost object becomes its text as
// written, so that 1.50 stays 1.50.
Json parse_loose_json(std::string_view text, std::string_view source, int64_t line, const ColumnMap& columns);

inline bool starts_with_comment(std::string_view text) {
  return text.starts_with("//") || text.starts_with('#');
}

}  // namespace temper
