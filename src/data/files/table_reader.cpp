// CSV and TSV: records to rows.

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/files/row_source.h"
#include "data/files/table_layout.h"

namespace temper {
namespace {

Cells column_names(const Cells& header, const ColumnMap& columns) {
  if (header.size() > kMaxOrderedKeys) fail("the header has more than {} columns", kMaxOrderedKeys);
  Cells names;
  std::set<std::string> seen;
  for (const std::string& cell : header) {
    std::string name(trim_blanks(cell));
    if (!name.empty() && !seen.insert(ascii_lower(name)).second) {
      if (is_field_name(name, columns) || plain_name(name) == "label")
        fail("the header has two columns named {}; rename or remove one", quote(trim_blanks(cell)));
      name.clear();
    }
    names.push_back(name.empty() ? fmt::format("column {}", names.size() + 1) : name);
  }
  return names;
}

class TableReader {
 public:
  TableReader(RowSource& source, const TableDialect& dialect)
      : source_(source), dialect_(dialect), records_(source.input, dialect) {}

  void read() {
    if (!records_.next()) return;
    // A header in another encoding cannot be skipped as a row can.
    if (!source_.accepts_bytes(records_.text(), records_.line()))
      fail("{}: the header cannot be read", place());
    header_ = records_.cells();
    names_ = naming(place(), [&] { return column_names(header_, source_.columns); });
    if (count_known_names(header_, source_.columns) == 0)
      source_.sink.note_guess(fmt::format("line {} is taken for the header", records_.line()));
    while (records_.next()) {
      if (!source_.accepts_bytes(records_.text(), records_.line())) continue;
      refuse_lone_quotes();
      add_record();
    }
  }

 private:
  std::string place() const { return fmt::format("{}:{}", source_.input.name(), records_.line()); }

  void add_record() {
    const Cells& cells = records_.cells();
    // Tables joined with `cat` repeat the header.
    const auto same = [](auto& name, auto& cell) { return has_plain_name(cell, plain_name(name)); };
    if (names_.size() > 1 && std::equal(header_.begin(), header_.end(), cells.begin(), cells.end(), same))
      return;
    // Empty values at the end may be added or left off, but a lone value is more likely the rest of a row.
    if (used_width(cells) > names_.size() || cells.size() < std::min<size_t>(used_width(header_), 2)) {
      source_.sink.add_broken(
          fmt::format("{}: expected {} values, as in the header, found {}; put a value with a delimiter or a "
                      "line break in quotes",
                      place(), names_.size(), cells.size()));
      return;
    }
    Json row = Json::object();
    for (size_t i = 0; i < std::min(names_.size(), cells.size()); ++i)
      row.get_ref<Json::object_t&>().emplace_back(names_[i], cells[i]);
    source_.sink.add_row(std::move(row), records_.line());
  }

  // Whether a line of the current record has the header's width, or all the record's values but for empty
  // ones.
  bool could_be_row(std::string_view line) const {
    const auto width = [](std::string_view text) -> size_t { return std::ranges::count(text, '\t') + 1; };
    const size_t used = width(line.substr(0, line.find_last_not_of("\t\r\n") + 1));
    return width(line) == names_.size() ||
           (used >= std::max<size_t>(used_width(records_.cells()), 2) && used <= names_.size());
  }

  // In TSV, two quotes that are only text can make one well-formed value of the rows between them.
  void refuse_lone_quotes() {
    if (dialect_.delimiter != '\t' || shows_quoting_) return;
    const std::string& text = records_.text();
    TextInput input(text, "", records_.line());
    int64_t rows = 0, last_line = 0;
    shows_quoting_ = std::ranges::any_of(records_.cells(), [&](const std::string& cell) {
      return cell.find('"') != std::string::npos && text.find(cell) == std::string::npos;
    });
    for (std::string line; input.read_line(line);) {
      if (trim_blanks(line).empty()) continue;
      const bool is_indented = rows > 0 && line.starts_with('\t');
      if (is_indented || !could_be_row(line)) return;
      ++rows;
      last_line = input.line() - (line.ends_with('\n') || line.ends_with('\r') ? 1 : 0);
    }
    if (rows < 2 || shows_quoting_) return;
    fail(
        "{}: a quote opens a value here and one on line {} closes it, but the {} lines could also be rows; "
        "if they are, put each value that has a quote in quotes and double the one inside; if not, save the "
        "table as CSV",
        place(), last_line, rows);
  }

  RowSource& source_;
  TableDialect dialect_;
  RecordReader records_;
  Cells header_, names_;
  bool shows_quoting_ = false;  // a value has had a doubled quote
};

}  // namespace

void read_table(RowSource& source, const TableLayout& layout) {
  TextInput& input = source.input;
  input.skip_to_line(layout.header_line);
  if (layout.titles > 0)
    inform("{}: the header is on line {}; what is above it is not read", input.name(), layout.header_line);
  TableReader(source, complete_dialect(input, layout)).read();
}

}  // namespace temper
