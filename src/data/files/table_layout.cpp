#include "data/files/table_layout.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/strings.h"

namespace temper {
namespace {

constexpr int kMostTitles = 30, kRecordsCompared = 10;
constexpr size_t kLongestName = 40;

// The whole lines among the next `bytes`, or a few more.
std::string_view lines_ahead(TextInput& input, size_t bytes) {
  const std::string_view text = input.look_ahead(bytes);
  return text.size() < bytes ? text : text.substr(0, text.find_last_of("\r\n") + 1);
}

// Empty if the record's quotes are wrong.
Cells first_record(std::string_view text, const TableDialect& dialect) {
  TextInput input(text, "", 1);
  RecordReader records(input, dialect);
  try {
    return records.next() ? records.cells() : Cells();
  } catch (const Error&) {
    return {};
  }
}

// Whether there are records after the first, and `count` of them, or all, have `width` cells.
bool has_records_of_width(std::string_view text, const TableDialect& dialect, size_t width, int64_t count) {
  TextInput input(text, "", 1);
  RecordReader records(input, dialect);
  int64_t seen = -1;
  try {
    for (; seen < count && records.next(); ++seen) {
      if (records.cells().size() != width) return false;
    }
  } catch (const Error&) {
    return false;
  }
  return seen > 0;
}

int64_t count_filled(const Cells& cells) {
  return std::ranges::count_if(cells, [](auto& cell) { return !trim_blanks(cell).empty(); });
}

// A place where the header may be.
struct HeaderCandidate {
  TableLayout layout;
  std::string_view text;  // from there on
  int64_t filled = 0;     // cells
};

// The record at the start of `text`, with the delimiter that makes most of it.
HeaderCandidate read_as_header(std::string_view text, const ColumnMap& columns, char usual) {
  HeaderCandidate best{{.dialect = {usual}}, text};
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  // Spreadsheets write semicolons where the decimal mark is a comma.
  for (const char delimiter : {usual, '\t', ';', ',', '|'}) {
    if (delimiter != usual && line.find(delimiter) == std::string_view::npos && !line.starts_with('"'))
      continue;
    const Cells cells = first_record(text, {.delimiter = delimiter, .trims_spaces = true});
    const int known = count_known_names(cells, columns);
    if (std::pair(known, std::min<size_t>(cells.size(), 2)) <=
        std::pair(best.layout.known_names, std::min<size_t>(best.layout.width, 2)))
      continue;
    best.layout = {.dialect = {delimiter}, .width = cells.size(), .known_names = known};
    best.layout.short_names =
        !cells.empty() && !cells[0].empty() &&
        std::ranges::all_of(cells, [](auto& cell) { return cell.size() <= kLongestName; });
    best.filled = count_filled(cells);
  }
  return best;
}

// Adds what the header's spaces and the records below it show.
TableLayout completed(const HeaderCandidate& header) {
  TableLayout layout = header.layout;
  TableDialect& dialect = layout.dialect;
  if (layout.width == 1) dialect.delimiter = kNoDelimiter;
  // Someone who types a space after each delimiter of the header does so in the rows too.
  const Cells cells = first_record(header.text, dialect);
  const auto names = static_cast<int64_t>(used_width(cells));
  dialect.trims_spaces =
      layout.width > 1 &&
      (cells.empty() || (names > 1 && std::all_of(cells.begin() + 1, cells.begin() + names,
                                                  [](auto& cell) { return cell.starts_with(' '); })));
  TableDialect unquoted = dialect;
  unquoted.has_quoting = false;
  layout.regular = has_records_of_width(header.text, dialect, layout.width, kRecordsCompared) ||
                   has_records_of_width(header.text, unquoted, layout.width, kRecordsCompared);
  return layout;
}

// Excel's hint, such as "sep=;".
std::optional<char> stated_delimiter(std::string_view text) {
  if (text.starts_with('"')) text.remove_prefix(1);
  if (text.size() < 5 || ascii_lower(text.substr(0, 4)) != "sep=") return std::nullopt;
  return text[4];
}

// The ways in which the cells of a table that is split with no regard to quotes have them.
struct QuoteUses {
  bool wraps = false;    // at both ends
  bool inside = false;   // within a cell, where a writer that quotes would have doubled it
  bool opens = false;    // at the start, and nowhere else
  bool starts = false;   // at the start, but not as in a quoted value
  bool escaped = false;  // doubled or after a backslash, in a cell that starts with one

  void add(std::string_view cell) {
    if (cell.find('"') == std::string_view::npos) return;
    cell = cell.substr(0, cell.find_last_not_of(' ') + 1);
    const bool at_start = cell.starts_with('"'), at_ends = at_start && cell.size() > 1 && cell.ends_with('"');
    const std::string_view inner = cell.substr(at_start ? 1 : 0, cell.size() - (at_ends ? 2 : 0));
    const bool within = inner.find('"') != std::string_view::npos;
    wraps |= at_ends;
    inside |= within;
    opens |= at_start && !at_ends && !within;
    starts |= at_start && (within || !at_ends);
    escaped |= at_start && (contains(inner, "\"\"") || contains(inner, "\\\""));
  }
};

// Whether the table was written without quoting: each line is a whole row, nothing is escaped, and reading
// the quotes as quoting fails.
bool quotes_are_text(std::string_view text, const TableLayout& layout) {
  if (text.find('"') == std::string_view::npos) return false;
  TableDialect unquoted = layout.dialect;
  unquoted.has_quoting = false;
  TextInput input(text, "", 1);
  QuoteUses uses;
  for (RecordReader records(input, unquoted); records.next();) {
    for (const std::string& cell : records.cells()) uses.add(cell);
    if (uses.escaped || records.cells().size() != layout.width) return false;
  }
  // Values hold no tabs, so TSV is often written so. Other tables need quoting, and may only be damaged.
  const bool plausible =
      layout.dialect.delimiter == '\t' ? !uses.wraps || uses.inside : !uses.wraps && !uses.opens;
  return uses.starts && plausible && !has_records_of_width(text, layout.dialect, layout.width, INT64_MAX);
}

}  // namespace

TableLayout find_table_layout(TextInput& input, const ColumnMap& columns, char usual_delimiter) {
  TextInput sample(lines_ahead(input, kMiB), input.name(), input.line());
  std::string line;
  if (const std::optional<char> stated = stated_delimiter(sample.peek())) {
    usual_delimiter = *stated;
    sample.read_line(line);
  }
  std::optional<TableLayout> first, likely, one_name;
  int64_t titles = 0, widest_title = 1;
  for (bool after_blank = false; titles <= kMostTitles && !sample.peek().empty();) {
    const std::string_view text = sample.peek();
    const int64_t number = sample.line();
    sample.read_line(line);
    if (line.find_first_not_of(" \t\r\n,;\"") == std::string::npos &&
        std::ranges::count(line, '"') % 2 == 0) {
      after_blank = true;
      continue;
    }
    HeaderCandidate candidate = read_as_header(text, columns, usual_delimiter);
    candidate.layout.header_line = number;
    candidate.layout.titles = titles;
    // Below what looks like a header, "q,a" is as likely to be a row.
    if (likely && trim_blanks(line).size() <= 3) candidate.layout.known_names = 0;
    const int known = candidate.layout.known_names;
    if (known > 0 || !first || (!likely && candidate.filled > widest_title)) {
      const TableLayout layout = completed(candidate);
      // One known name may be a title, such as "Messages", or a value in a table with other names.
      const bool stands_out = after_blank || candidate.filled > widest_title || widest_title == 1;
      if (known > 1 && (!one_name || layout.regular)) return layout;
      if (known == 1 && !one_name && (titles == 0 || (stands_out && layout.regular))) {
        if (candidate.filled > 1) return layout;
        one_name = layout;
      }
      if (!first) first = layout;
      if (!likely && layout.regular && candidate.filled > 1) likely = layout;
    }
    // The lines of a quoted value are no place for a header.
    for (const std::string& cell : first_record(text, candidate.layout.dialect)) {
      for (TextInput lines(cell, "", 1); lines.read_line(line);) {
        if (line.ends_with('\n') || line.ends_with('\r')) sample.read_line(line);
      }
    }
    widest_title = std::max(widest_title, candidate.filled);
    after_blank = false;
    ++titles;
  }
  return one_name.value_or(likely.value_or(first.value_or(TableLayout{.dialect = {usual_delimiter}})));
}

TableDialect complete_dialect(TextInput& input, const TableLayout& layout) {
  const std::string_view text = lines_ahead(input, kMaxRowBytes);
  TableDialect dialect = layout.dialect;
  dialect.has_quoting = !quotes_are_text(text, layout);
  // Where no line ends with a bare LF, an editor or git has changed those inside values too.
  const auto is_bare_lf = [](char before, char c) { return c == '\n' && before != '\r'; };
  dialect.converts_line_ends = std::ranges::adjacent_find(text, is_bare_lf) == text.end();
  return dialect;
}

}  // namespace temper
