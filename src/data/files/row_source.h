#pragma once

#include <cstdint>
#include <string_view>

#include "data/files/field_names.h"
#include "data/files/row_reader.h"

// What read_rows() gives to the reader of each text format.
namespace temper {

struct TableLayout;

struct RowSource {
  TextInput& input;
  const ReadOptions& options;
  ColumnMap columns;
  RowSink& sink;

  // Whether a row's text is UTF-8. If not, throws, or with --skip-bad-rows reports the row as broken.
  bool accepts_bytes(std::string_view text, int64_t line);
};

// JSON Lines, or JSON in any of the layouts of docs/data.md.
void read_json_rows(RowSource& source);

// Every value is a string.
void read_table(RowSource& source, const TableLayout& layout);

}  // namespace temper
