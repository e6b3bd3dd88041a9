#pragma once

#include <cstdint>

#include "data/files/field_names.h"
#include "data/files/table_records.h"

namespace temper {

// What the start of a file shows of the table in it.
struct TableLayout {
  TableDialect dialect;
  int64_t header_line = 1;
  int64_t titles = 0;        // records above the header
  size_t width = 0;          // of the header
  int known_names = 0;       // as count_known_names() gives
  bool short_names = false;  // as a header has, and a first row of text does not
  bool regular = false;      // some records follow, and the first few have the header's width
};

// Looks ahead in `input` without consuming it. The header is the first record with known names, or else the
// first that looks like one.
TableLayout find_table_layout(TextInput& input, const ColumnMap& columns, char usual_delimiter);

// Settles how quotes and line endings are meant, by looking ahead from the header.
TableDialect complete_dialect(TextInput& input, const TableLayout& layout);

}  // namespace temper
