#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "formats/parquet/metadata.h"

namespace temper::parquet {

// Where an entry of a column belongs in its row.
struct Levels {
  int repetition = 0;  // which of the lists around it goes on, the outermost being 1; 0 starts a row
  int definition = 0;  // how many of the optional and repeated fields on its path are present
  bool operator==(const Levels&) const = default;
};

// A leaf of the schema.
struct Column {
  Field field;
  std::string path;  // for messages: "messages.content"
  size_t chunk = 0;  // its place in each row group
  Levels highest;
};

// The shape of a JSON value, with the schema's ways of spelling lists and maps resolved.
struct Node {
  enum class Kind { kValue, kStruct, kList, kMap };
  Kind kind = Kind::kValue;
  std::string_view name;
  bool nullable = false;
  int definition = 0;          // at which it is not null; a list or map with members is above that
  int repetition = 0;          // of a list's or map's members after the first
  size_t begin = 0, end = 0;   // its columns
  std::vector<Node> children;  // a struct's fields, a list's element, or a map's key and value
};

struct Schema {
  Node row;
  std::vector<Column> columns;        // those that are read
  std::vector<std::string> left_out;  // the paths of the rest
  size_t chunks = 0;                  // in each row group
};

Schema resolve_schema(std::span<const Field> fields);

// Whether a leaf's values can be given as JSON.
bool has_json_form(const Field& field);

// A value from a ValueDecoder, of a field that has_json_form().
Json json_form(std::string_view bytes, const Field& field);

}  // namespace temper::parquet
