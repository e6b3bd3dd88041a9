#include "data/files/row_reader.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/files/json_text.h"
#include "data/files/row_source.h"
#include "data/files/table_layout.h"
#include "formats/parquet/parquet.h"

namespace temper {
namespace {

// Tokenizing takes many times a text's size, so a longer plain text goes on in another row.
constexpr size_t kPlainRowBytes = 2 * kMiB;

bool has_text_extension(const Path& file) {
  const std::string extension = extension_of(file);
  return extension == ".txt" || extension == ".md";
}

// What a file is and the way out, given its first bytes, if it is nothing that can be read.
std::optional<std::string> foreign_format(std::string_view start, const std::string& extension) {
  constexpr std::string_view kArrow =
      "an Arrow file, as save_to_disk writes; in Python, save one split with "
      "datasets.load_from_disk(FOLDER).to_parquet(FILE)";
  constexpr std::string_view kZip = "PK\x03\x04", kOffice = "\xD0\xCF\x11\xE0";
  static constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"ARROW1", "an Arrow (Feather) file; save the table as Parquet"},
      {"\xFF\xFF\xFF\xFF", kArrow},
      {kZip, "a zip archive or an office document; unpack it, or save it as CSV UTF-8 or plain text"},
      {kOffice, "an office document; save it as CSV UTF-8 or plain text"},
      {"\xFD\x37zXZ", "an xz archive; unpack it"},
      {"7z\xBC\xAF", "a 7z archive; unpack it"},
      {"%PDF-", "a PDF document; save its text as .txt"},
      {"{\\rtf", "rich text (RTF); save it as plain text"},
      {"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"}};
  static constexpr std::pair<std::string_view, std::string_view> kWorkbooks[] = {
      {".xlsx", "an Excel"}, {".xlsm", "an Excel"},       {".xlsb", "an Excel"},
      {".xls", "an Excel"},  {".ods", "an OpenDocument"}, {".numbers", "a Numbers"}};
  for (const auto& [ending, maker] : kWorkbooks) {
    if (extension == ending && (start.starts_with(kZip) || start.starts_with(kOffice)))
      return fmt::format("{} workbook ({}); save the sheet as CSV UTF-8", maker, ending);
  }
  for (const auto& [signature, name] : kSignatures) {
    if (start.starts_with(signature)) return std::string(name);
  }
  const auto has_at = [&](size_t at, std::string_view mark) {
    return start.size() > at && start.substr(at).starts_with(mark);
  };
  if (has_at(0, "BZh") && has_at(4, "1AY&SY")) return "a bzip2 archive; unpack it";
  if (has_at(256, {"\0ustar", 6})) return "a tar archive; unpack it";
  if (has_at(0, {"SQLite format 3\0", 16})) return "an SQLite database; export the table as CSV or JSON";
  return std::nullopt;
}

void refuse_wide_text(TextInput& input) {
  const std::string_view start = input.peek().substr(0, 4);
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF"))
    fail("{}:1: expected UTF-8, found UTF-16 text; save the file as UTF-8, or give --encoding UTF-16",
         input.name());
  if (start.find('\0') != std::string_view::npos) {
    fail(
        "{}:1: expected UTF-8, found binary data or UTF-16 text; save text as UTF-8, or give --encoding "
        "NAME, such as UTF-16LE",
        input.name());
  }
}

// Whether the text starts as a JSON row or a list of them does, and as no table or prose would.
bool opens_json(std::string_view start) {
  start = trim_blanks(start);
  if (start.starts_with('[')) start = trim_blanks(start.substr(1));
  return start.starts_with('{') && trim_blanks(start.substr(1)).find_first_of("\"'") == 0;
}

std::string first_line_of(TextInput& input) {
  const std::string_view start = trim_blanks(input.peek()).substr(0, 100);
  return std::string(start.substr(0, start.find_first_of("\r\n")));
}

// For a file that is not plain text: its table's layout, or nothing if it is JSON. Fails if it is neither.
std::optional<TableLayout> table_unless_json(const Path& file, TextInput& input, const ColumnMap& columns) {
  const std::string extension = extension_of(file), start = first_line_of(input);
  const bool is_table = extension == ".csv" || extension == ".tsv";
  if (start.starts_with("```")) {
    fail("{}:1: the file starts with a Markdown code fence; remove the lines of ``` around the data",
         input.name());
  }
  if (is_table ? opens_json(input.peek()) : start.empty() || start.starts_with('[') || start.starts_with('{'))
    return std::nullopt;
  const TableLayout table = find_table_layout(input, columns, extension == ".tsv" ? '\t' : ',');
  if (is_table || (table.known_names > 0 && table.regular)) return table;
  if (has_data_extension(file) || starts_with_comment(start)) return std::nullopt;
  fail("{}:1: expected JSON, or a name that ends in .csv, .tsv or .txt, found {}", input.name(),
       quote(start));
}

// A spreadsheet saves "tab delimited" text as .txt.
std::optional<TableLayout> table_in_text(const Path& file, TextInput& input, const ColumnMap& columns,
                                         const ReadOptions& options) {
  if (extension_of(file) != ".txt") return std::nullopt;
  const TableLayout layout = find_table_layout(input, columns, '\t');
  if (!columns.empty() && layout.known_names > 0) return layout;
  const bool starts_with_tabs = layout.dialect.delimiter == '\t' && layout.titles == 0;
  if (layout.width < 2) {
    std::string_view row = input.peek();
    row = trim_blanks(row.substr(std::min(row.find_first_of("\r\n"), row.size())));
    const bool has_chats = layout.known_names > 0 && opens_json(row.substr(row.starts_with('"') ? 1 : 0));
    return has_chats ? std::optional(layout) : std::nullopt;
  }
  if (layout.known_names > 1 && (layout.regular || starts_with_tabs)) return layout;
  constexpr int64_t kMostTitleLines = 3;  // more are a document that has a table in it
  if (layout.dialect.delimiter != '\t' || layout.titles > kMostTitleLines || !layout.regular ||
      !layout.short_names || options.text_rows != "file")
    return std::nullopt;
  return layout;
}

void read_plain_text(RowSource& source) {
  TextInput& input = source.input;
  const std::string& unit = source.options.text_rows;
  std::string text, line;
  int64_t first_line = 0;
  const auto end_row = [&] {
    if (!text.empty()) {
      text.resize(text.find('\n', text.find_last_not_of(" \t\n")));  // the end of its last line with text
      source.sink.add_plain_text(text, first_line);
    }
    text.clear();
  };
  for (int64_t number = input.line(); input.read_line(line); number = input.line()) {
    line.erase(line.find_last_not_of("\r\n") + 1);
    if (trim_blanks(line).empty() && (text.empty() || unit != "file")) {
      end_row();
      continue;
    }
    if (!source.accepts_bytes(line, number)) continue;
    if (text.empty()) first_line = number;
    text.append(line).push_back('\n');
    if (unit == "line" || text.size() >= kPlainRowBytes) end_row();
  }
  end_row();
}

// A table gives every object in a column the keys of all the others, as nulls.
void remove_null_keys(Json& value) {
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end();) {
    remove_null_keys(*item);
    item = value.is_object() && item->is_null() ? value.erase(item) : std::next(item);
  }
}

void read_parquet_rows(const Path& file, const ColumnMap& columns, RowSink& sink) {
  if (uncompressed_name(file) != file)
    fail("{}: a Parquet file is not read from inside gzip or zstd; unpack it", file);
  const auto add_row = [&](Json row, int64_t number) {
    for (Json& value : row) remove_null_keys(value);
    sink.add_row(std::move(row), number);
  };
  read_parquet(file, add_row, [&](std::string_view path) {
    static constexpr std::string_view kMedia[] = {"image", "images", "audio", "audios", "video", "videos"};
    const std::string_view column = path.substr(0, path.find('.'));
    if (columns.empty() && (is_one_of(plain_name(column), kMedia) || is_field_name(column, columns))) {
      fail(
          "{}: the column {} holds bytes, which cannot be trained; to train without it, name the other "
          "columns, as in --columns prompt=COLUMN,completion=COLUMN",
          file, quote(path));
    }
  });
}

}  // namespace

bool RowSource::accepts_bytes(std::string_view text, int64_t line) {
  try {
    check_row_bytes(text);
    return true;
  } catch (const Error& error) {
    const std::string message =
        fmt::format("{}:{}: {}; {}", input.name(), line, error.what(),
                    text.find('\0') != std::string_view::npos
                        ? "remove it, or if the file is UTF-16, save it as UTF-8 or give --encoding UTF-16LE"
                        : "save the file as UTF-8, or give --encoding NAME, such as windows-1252");
    // The sink would advise skipping, which loses every row with an accent.
    if (!options.skip_bad_rows) throw Error(message);
    sink.add_broken(message);
    return false;
  }
}

Path uncompressed_name(const Path& file) {
  const std::string extension = ascii_lower(file.extension().string());
  return extension == ".gz" || extension == ".zst" || extension == ".zstd" ? Path(file).replace_extension()
                                                                           : file;
}

std::string extension_of(const Path& file) {
  return ascii_lower(uncompressed_name(file).extension().string());
}

bool has_data_extension(const Path& file) {
  static constexpr std::string_view kOfRows[] = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"};
  return is_one_of(extension_of(file), kOfRows) || has_text_extension(file);
}

bool is_document(const Path& file) {
  if (!has_text_extension(file)) return false;
  if (!is_file(file)) return true;
  try {
    TextInput input(file);
    if (opens_json(input.peek())) return false;
    const std::optional<TableLayout> table = table_in_text(file, input, {}, {});
    return !table || table->known_names == 0;
  } catch (const Error&) {  // reported if the file is read
    return true;
  }
}

void read_rows(const Path& file, const ReadOptions& options, RowSink& sink) {
  TextInput input(file);
  const std::string extension = extension_of(file);
  const ColumnMap columns = parse_columns(options.columns).fields;
  if (const auto format = foreign_format(input.peek(), extension))
    fail("{}:1: expected JSON, CSV, TSV, Parquet or text, found {}", input.name(), *format);
  if (extension == ".parquet" ? !opens_json(input.peek())
                              : input.peek().starts_with("PAR1") && !has_text_extension(file)) {
    read_parquet_rows(file, columns, sink);
    return;
  }
  if (!options.encoding.empty()) input.convert_from(options.encoding);
  refuse_wide_text(input);

  RowSource source{input, options, columns, sink};
  if (!has_text_extension(file) || opens_json(input.peek())) {
    const std::optional<TableLayout> table = table_unless_json(file, input, columns);
    table ? read_table(source, *table) : read_json_rows(source);
    return;
  }
  const std::optional<TableLayout> table = table_in_text(file, input, columns, options);
  if (table && table->known_names == 0) {
    input.skip_to_line(table->header_line);
    fail(
        "{}:{}: this looks like a table with the header {}; name its columns, as in --columns "
        "prompt=COLUMN,completion=COLUMN, or read it as plain text with --text-rows line or paragraph",
        input.name(), table->header_line, quote(first_line_of(input)));
  }
  table ? read_table(source, *table) : read_plain_text(source);
}

}  // namespace temper
