#pragma once

#include <csv.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/non_copyable.h"
#include "data/files/text_input.h"

namespace temper {

using Cells = std::vector<std::string>;

constexpr char kNoDelimiter = '\x1F';  // of a table of one column

struct TableDialect {
  char delimiter = ',';
  bool trims_spaces = false;        // around values, outside their quotes
  bool has_quoting = true;          // or else a quote is a character like any other
  bool converts_line_ends = false;  // inside values, to LF
};

// The records of CSV or TSV, through libcsv.
class RecordReader : NonCopyable {
 public:
  RecordReader(TextInput& input, const TableDialect& dialect);
  ~RecordReader() { csv_free(&parser_); }

  // Moves to the next record that is not blank. Returns false at the end.
  bool next();

  const Cells& cells() const { return cells_; }
  const std::string& text() const { return text_; }  // as in the file
  int64_t line() const { return line_; }

 private:
  bool read_record();
  void feed(std::string_view text);

  TextInput& input_;
  TableDialect dialect_;
  csv_parser parser_{};
  Cells cells_;
  std::string text_;
  int64_t line_ = 0;
};

// The number of cells up to the last that is not blank.
size_t used_width(const Cells& cells);

}  // namespace temper
