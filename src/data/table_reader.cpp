// CSV and TSV, through libcsv.

#include <csv.h>

#include <algorithm>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/row_reader.h"
#include "text/tokenizer/quote.h"

namespace temper {
namespace {

using Cells = std::vector<std::string>;

// Spreadsheets write semicolons where the decimal mark is a comma.
char delimiter_of(std::string_view start, char usual) {
  const std::string_view header = start.substr(0, start.find_first_of("\r\n"));
  for (const char delimiter : {usual, '\t', ';', ','}) {
    if (header.find(delimiter) != std::string_view::npos) return delimiter;
  }
  return usual;
}

class RecordReader {
 public:
  RecordReader(TextInput& input, char delimiter) : input_(input) {
    csv_init(&parser_, CSV_STRICT);
    csv_set_delim(&parser_, delimiter);
    csv_set_space_func(&parser_, [](unsigned char) { return 0; });  // spaces belong to the text
    csv_set_blk_size(&parser_, 1 << 16);
  }
  ~RecordReader() { csv_free(&parser_); }
  RecordReader(const RecordReader&) = delete;
  RecordReader& operator=(const RecordReader&) = delete;

  // Moves to the next record that is not blank. Returns false at the end.
  bool next() {
    const auto blank = [](const std::string& cell) { return trim_blanks(cell).empty(); };
    while (read_record()) {
      if (!std::all_of(cells_.begin(), cells_.end(), blank)) return true;
    }
    return false;
  }

  const Cells& cells() const { return cells_; }
  int64_t line() const { return line_; }

 private:
  bool read_record() {
    cells_.clear();
    line_ = input_.line();
    size_t bytes = 0;
    for (std::string text; input_.read_line(text);) {
      input_.check_row_size(bytes += text.size(), line_);
      if (!text.ends_with('\n') && !text.ends_with('\r')) text += '\n';
      feed(text);
      if (parser_.quoted == 0) return true;
    }
    if (bytes > 0) fail("{}:{}: a quoted value in this row is never closed", input_.name(), line_);
    return false;
  }

  // Strict, except that a quote inside a value that did not start with one is only a character.
  void feed(std::string_view text) {
    const auto add_cell = [](void* bytes, size_t size, void* cells) {
      static_cast<Cells*>(cells)->emplace_back(static_cast<const char*>(bytes), size);
    };
    while (!text.empty()) {
      const bool is_quote = text.front() == '"';
      const std::string_view part = text.substr(0, is_quote ? 1 : text.find('"'));
      csv_set_opts(&parser_, is_quote && parser_.quoted == 0 ? 0 : CSV_STRICT);
      if (csv_parse(&parser_, part.data(), part.size(), add_cell, nullptr, &cells_) != part.size()) {
        fail("{}:{}: a quoted value goes on after its closing quote, at {}; double each quote inside it",
             input_.name(), line_, quote(trim_blanks(text)));
      }
      text.remove_prefix(part.size());
    }
  }

  TextInput& input_;
  csv_parser parser_{};
  Cells cells_;
  int64_t line_ = 0;
};

Cells column_names(const Cells& header) {
  if (header.size() > kMaxOrderedKeys) fail("the header has more than {} columns", kMaxOrderedKeys);
  Cells names;
  std::set<std::string> seen;
  for (const std::string& cell : header) {
    check_row_bytes(cell);
    const std::string_view name = trim_blanks(cell);
    names.push_back(name.empty() ? fmt::format("column {}", names.size() + 1) : ascii_lower(name));
    if (!seen.insert(names.back()).second) fail("the header has two columns named {}", quote(name));
  }
  return names;
}

Json row_of_cells(const Cells& names, const Cells& cells) {
  if (cells.size() != names.size())
    fail("expected {} values, as in the header, found {}", names.size(), cells.size());
  Json row = Json::object();
  for (size_t i = 0; i < names.size(); ++i) {
    check_row_bytes(cells[i]);
    row.get_ref<Json::object_t&>().emplace_back(names[i], cells[i]);
  }
  return row;
}

void add_record(const Cells& names, const Cells& cells, const std::string& file, int64_t line,
                RowSink& sink) {
  Json row;
  try {
    row = row_of_cells(names, cells);
    // Tables joined with `cat` repeat the header.
    const auto same = [](auto& name, auto& cell) { return name == ascii_lower(trim_blanks(cell)); };
    if (names.size() > 1 && std::equal(names.begin(), names.end(), cells.begin(), same))
      fail("this row repeats the header");
  } catch (const Error& error) {
    sink.add_broken(fmt::format("{}:{}: {}", file, line, error.what()));
    return;
  }
  sink.add_row(row, line);
}

}  // namespace

void read_table(TextInput& input, char usual_delimiter, RowSink& sink) {
  std::string_view start = input.peek();
  start.remove_prefix(std::min(start.find_first_not_of("\r\n"), start.size()));
  RecordReader records(input, delimiter_of(start, usual_delimiter));
  const auto place = [&] { return fmt::format("{}:{}", input.name(), records.line()); };
  if (!records.next()) return;
  // Excel's hint, which delimiter_of() has followed.
  if (records.cells() == Cells{"sep=", ""} && !records.next()) return;
  const Cells names = naming(place(), [&] { return column_names(records.cells()); });
  if (names.size() > 1 && records.cells()[1].starts_with(' '))
    warn("{}: the header has a space after its delimiter; such spaces in the rows are kept as text", place());
  const int64_t header_line = records.line();
  if (!records.next()) return;
  try {
    add_record(names, records.cells(), input.name(), records.line(), sink);
  } catch (const Error& error) {  // which a title above the real header would cause
    fail("{} (line {} is taken for the header)", error.what(), header_line);
  }
  while (records.next()) add_record(names, records.cells(), input.name(), records.line(), sink);
}

}  // namespace temper
