#include "data/files/table_records.h"

#include <algorithm>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace temper {

RecordReader::RecordReader(TextInput& input, const TableDialect& dialect) : input_(input), dialect_(dialect) {
  csv_init(&parser_, CSV_STRICT);
  csv_set_delim(&parser_, dialect.delimiter);
  if (!dialect.has_quoting) csv_set_quote(&parser_, 0xFF);  // which is no byte of UTF-8
  if (dialect.trims_spaces) {
    csv_set_space_func(&parser_, [](unsigned char c) { return c == ' ' ? 1 : 0; });
  } else {
    csv_set_space_func(&parser_, [](unsigned char) { return 0; });
  }
  csv_set_blk_size(&parser_, 1 << 16);
}

bool RecordReader::next() {
  while (read_record()) {
    if (used_width(cells_) > 0) return true;
  }
  return false;
}

bool RecordReader::read_record() {
  cells_.clear();
  text_.clear();
  line_ = input_.line();
  for (std::string text; input_.read_line(text);) {
    const bool is_first = text_.empty();
    text_ += text;
    input_.check_row_size(text_.size(), line_);
    if (dialect_.converts_line_ends) text.erase(text.find_last_not_of("\r\n") + 1);
    if (!text.ends_with('\n') && !text.ends_with('\r')) text += '\n';
    // Tables joined with `cat` have a byte order mark in the middle.
    feed(is_first ? utf8::without_byte_order_mark(text) : text);
    if (parser_.quoted == 0) return true;
  }
  if (!text_.empty()) fail("{}:{}: a quoted value in this row is never closed", input_.name(), line_);
  return false;
}

// Strict, except that a quote inside a value that did not start with one is only a character.
void RecordReader::feed(std::string_view text) {
  const auto add_cell = [](void* bytes, size_t size, void* cells) {
    static_cast<Cells*>(cells)->emplace_back(static_cast<const char*>(bytes), size);
  };
  while (!text.empty()) {
    const bool is_quote = text.front() == '"';
    const std::string_view part = text.substr(0, is_quote ? 1 : text.find('"'));
    csv_set_opts(&parser_, !dialect_.has_quoting || (is_quote && parser_.quoted == 0) ? 0 : CSV_STRICT);
    if (csv_parse(&parser_, part.data(), part.size(), add_cell, nullptr, &cells_) != part.size()) {
      fail("{}:{}: a quoted value goes on after its closing quote, at {}; double each quote inside it",
           input_.name(), line_, quote(trim_blanks(text)));
    }
    text.remove_prefix(part.size());
  }
}

size_t used_width(const Cells& cells) {
  return cells.rend() - std::find_if(cells.rbegin(), cells.rend(),
                                     [](const std::string& cell) { return !trim_blanks(cell).empty(); });
}

}  // namespace temper
