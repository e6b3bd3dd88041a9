#include "data/row_reader.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "formats/parquet/parquet.h"
#include "text/tokenizer/quote.h"
#include "text/tokenizer/utf8.h"

namespace temper {
namespace {

// Tokenizing takes many times a text's size, so a longer plain text goes on in another row.
constexpr size_t kPlainRowBytes = 2 * kMiB;

std::string extension_of(const Path& file) { return ascii_lower(file.extension().string()); }

// What a file is, given its first bytes, if it is nothing that can be read.
std::optional<std::string_view> foreign_format(std::string_view start) {
  static constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\xFF\xFE", "UTF-16 text"},
      {"\xFE\xFF", "UTF-16 text"},
      {"ARROW1", "an Arrow file"},
      {"\xFF\xFF\xFF\xFF", "an Arrow file"},
      {"\x1F\x8B", "a gzip archive"},
      {"\x28\xB5\x2F\xFD", "a zstd archive"},
      {"PK\x03\x04", "a zip archive or a spreadsheet"},
      {"version https://git-lfs", "a Git LFS pointer (run `git lfs pull`)"}};
  for (const auto& [signature, name] : kSignatures) {
    if (start.starts_with(signature)) return name;
  }
  if (start.substr(0, 4).find('\0') != std::string_view::npos) return "UTF-16 text or binary data";
  return std::nullopt;
}

void add_json(std::string_view text, const std::string& name, int64_t line, RowSink& sink) {
  Json row;
  try {
    naming(fmt::format("{}:{}", name, line), [&] { check_row_bytes(text); });
    row = parse_json(text, name, line);
    if (!row.is_object()) fail("{}:{}: expected a JSON object, found {}", name, line, row.type_name());
  } catch (const Error& error) {
    sink.add_broken(error.what());
    return;
  }
  sink.add_row(row, line);
}

void read_json_lines(TextInput& input, RowSink& sink) {
  std::string line;
  for (int64_t number = input.line(); input.read_line(line); number = input.line()) {
    std::string_view text = line;
    // Files joined with `cat` have one in the middle.
    if (text.starts_with(utf8::kByteOrderMark)) text.remove_prefix(utf8::kByteOrderMark.size());
    text = trim_blanks(text);
    if (!text.empty()) add_json(text, input.name(), number, sink);
  }
}

// Skips white space, and returns the byte after it.
std::optional<char> next_mark(TextInput& input) {
  while (!input.peek().empty()) {
    const size_t at = input.peek().find_first_not_of(" \t\r\n");
    input.skip(std::min(at, input.peek().size()));
    if (at != std::string_view::npos) return input.peek().front();
  }
  return std::nullopt;
}

// Takes the text of one JSON value, going by its brackets and quotes alone.
std::string take_json_value(TextInput& input) {
  const int64_t line = input.line();
  std::string text;
  int64_t depth = 0;
  bool in_string = false, escaped = false, done = false;
  while (!done) {
    const std::string_view bytes = input.peek();
    if (bytes.empty()) fail("{}:{}: not valid JSON: the file ends inside this row", input.name(), line);
    size_t count = 0;
    for (; count < bytes.size() && !done; ++count) {
      const char c = bytes[count];
      if (in_string) {
        in_string = escaped || c != '"';
        escaped = !escaped && c == '\\';
      } else if (depth == 0 && (c == ',' || c == ']' || c == '}')) {
        done = true;
        break;
      } else if (c == '{' || c == '[') {
        ++depth;
      } else if (c == '}' || c == ']') {
        done = --depth == 0;
      } else {
        in_string = c == '"';
      }
    }
    text += bytes.substr(0, count);
    input.skip(count);
    input.check_row_size(text.size(), line);
  }
  return text;
}

[[noreturn]] void fail_on_mark(TextInput& input, std::string_view wanted) {
  fail("{}:{}: not valid JSON: expected {}, found {}", input.name(), input.line(), wanted,
       input.peek().empty() ? "the end of the file" : quote(input.peek()));
}

void read_json_row(TextInput& input, RowSink& sink) {
  const int64_t line = input.line();
  const std::string text = take_json_value(input);
  if (text.empty()) fail_on_mark(input, "a row");
  add_json(text, input.name(), line, sink);
}

// A list of rows, or rows that follow one another as jq prints them.
void read_json(TextInput& input, RowSink& sink) {
  if (next_mark(input) != '[') {
    while (next_mark(input)) read_json_row(input, sink);
    return;
  }
  input.skip(1);
  while (next_mark(input) != ']') {
    if (input.peek().empty()) fail_on_mark(input, "a row or ]");
    read_json_row(input, sink);
    if (next_mark(input) == ',') {
      input.skip(1);
    } else if (next_mark(input) != ']') {
      fail_on_mark(input, "a comma or ] after a row");
    }
  }
  input.skip(1);
  if (next_mark(input)) fail_on_mark(input, "nothing after the list of rows");
}

void read_plain_text(TextInput& input, std::string_view unit, RowSink& sink) {
  std::string text, line;
  int64_t first_line = 0;
  const auto end_row = [&] {
    if (!text.empty()) {
      text.resize(text.find('\n', text.find_last_not_of(" \t\n")));  // the end of its last line with text
      sink.add_plain_text(text, first_line);
    }
    text.clear();
  };
  for (int64_t number = input.line(); input.read_line(line); number = input.line()) {
    line.erase(line.find_last_not_of("\r\n") + 1);
    if (trim_blanks(line).empty() && (text.empty() || unit != "file")) {
      end_row();
      continue;
    }
    try {
      check_row_bytes(line);
    } catch (const Error& error) {
      sink.add_broken(fmt::format("{}:{}: {}", input.name(), number, error.what()));
      continue;
    }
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

}  // namespace

bool has_text_extension(const Path& file) {
  const std::string extension = extension_of(file);
  return extension == ".txt" || extension == ".md";
}

bool has_data_extension(const Path& file) {
  for (const char* extension : {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}) {
    if (extension_of(file) == extension) return true;
  }
  return has_text_extension(file);
}

void read_rows(const Path& file, const ReadOptions& options, RowSink& sink) {
  TextInput input(file);
  if (const auto format = foreign_format(input.peek()))
    fail("{}:1: expected Parquet, or JSON, CSV, TSV or text in UTF-8, found {}", input.name(), *format);
  const std::string extension = extension_of(file);
  const std::string_view start = trim_blanks(input.peek());
  const std::string_view first_line = trim_blanks(start.substr(0, start.find_first_of("\r\n")));
  const bool opens_object = start.starts_with('{') && trim_blanks(start.substr(1)).starts_with('"');

  if (extension == ".parquet" ? !opens_object
                              : input.peek().starts_with("PAR1") && !has_text_extension(file)) {
    read_parquet(file, [&](Json row, int64_t number) {
      for (Json& value : row) remove_null_keys(value);
      sink.add_row(row, number);
    });
  } else if (!opens_object && (extension == ".csv" || extension == ".tsv")) {
    read_table(input, extension == ".csv" ? ',' : '\t', sink);
  } else if (!opens_object && has_text_extension(file)) {
    read_plain_text(input, options.text_rows, sink);
  } else if (start.starts_with('[') || first_line == "{") {
    read_json(input, sink);
  } else if (start.empty() || start.starts_with('{') || has_data_extension(file)) {
    read_json_lines(input, sink);
  } else {
    fail("{}:1: expected JSON, or a name that ends in .csv, .tsv or .txt, found {}", input.name(),
         quote(first_line));
  }
}

}  // namespace temper
