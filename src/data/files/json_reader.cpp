// JSON Lines, and the ways in which one JSON value holds many rows.

#include <algorithm>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "data/files/json_text.h"
#include "data/files/row_source.h"
#include "data/files/split_names.h"

namespace temper {
namespace {

// A table that is stored column by column has no whole row until its last column.
constexpr int64_t kMaxColumnsBytes = 256 * kMiB;

// Skips white space and comments, and returns the byte after them.
std::optional<char> next_mark(TextInput& input) {
  for (std::string comment; !input.peek().empty();) {
    const size_t at = input.peek().find_first_not_of(" \t\r\n");
    input.skip(std::min(at, input.peek().size()));
    if (at == std::string_view::npos) continue;
    const std::string_view start = input.look_ahead(3);
    if (starts_with_comment(start)) {
      input.read_line(comment);
    } else if (const size_t mark = start.size() - utf8::without_byte_order_mark(start).size(); mark > 0) {
      input.skip(mark);  // files joined with `cat` have one in the middle
    } else {
      return start.front();
    }
  }
  return std::nullopt;
}

[[noreturn]] void fail_on_mark(TextInput& input, std::string_view wanted) {
  fail("{}:{}: not valid JSON: expected {}, found {}", input.name(), input.line(), wanted,
       input.peek().empty() ? "the end of the file" : quote(input.peek()));
}

bool take_mark(TextInput& input, char mark) {
  if (next_mark(input) != mark) return false;
  input.skip(1);
  return true;
}

std::string take_json_value(TextInput& input) {
  const int64_t line = input.line();
  std::string text;
  for (ValueScanner scanner; !scanner.done();) {
    const std::string_view bytes = input.peek();
    if (bytes.empty()) fail("{}:{}: not valid JSON: the file ends inside this row", input.name(), line);
    const size_t count = scanner.scan(bytes);
    text += bytes.substr(0, count);
    input.skip(count);
    input.check_row_size(text.size(), line);
  }
  if (text.empty()) fail_on_mark(input, "a row");
  return text;
}

// Walks the list or object that comes next. `take` has to take each value, and gets its key in an object.
void for_each_value(TextInput& input, const std::function<void(const std::string& key)>& take) {
  const char closer = next_mark(input) == '[' ? ']' : '}';
  input.skip(1);
  while (!take_mark(input, closer)) {
    if (input.peek().empty()) fail_on_mark(input, fmt::format("a row or {}", closer));
    Json key = "";
    if (closer == '}') {
      const int64_t line = input.line();
      key = parse_loose_json(take_json_value(input), input.name(), line, {});
      if (!key.is_string() || !take_mark(input, ':')) fail_on_mark(input, "a key in quotes and a colon");
      next_mark(input);
    }
    take(key.get_ref<const std::string&>());
    if (!take_mark(input, ',') && next_mark(input) != closer)
      fail_on_mark(input, fmt::format("a comma or {} after a row", closer));
  }
}

// The form of the value that comes next: the first keys of its objects and the first item of its lists.
void take_outline(TextInput& input, int depth, Json& outline) {
  constexpr size_t kMostKeys = 500;
  const char mark = next_mark(input).value_or('\0');
  if (depth == 0 || (mark != '{' && mark != '[')) {
    take_json_value(input);
    return;
  }
  outline = mark == '{' ? Json::object() : Json::array();
  for_each_value(input, [&](const std::string& key) {
    if (outline.size() >= (mark == '{' ? kMostKeys : 1)) {
      take_json_value(input);
    } else {
      take_outline(input, depth - 1, mark == '{' ? outline[key] : outline.emplace_back());
    }
  });
}

struct NextValue {
  Json outline;
  bool is_last = true, spans_lines = false;
};

// Outlines the next value without consuming it. Of one that is damaged or too long, only the start is
// outlined.
NextValue look_at_value(TextInput& input) {
  NextValue value;
  for (const int64_t bytes : {int64_t{4 * kKiB}, int64_t{256 * kKiB}, kMaxRowBytes}) {
    const std::string_view text = input.look_ahead(bytes);
    TextInput sample(text, input.name(), 1);
    value = {};
    try {
      take_outline(sample, 4, value.outline);
      value.spans_lines = sample.line() > 1;
      value.is_last = !next_mark(sample);
    } catch (const Error&) {  // reported when the value is read
      value.spans_lines = trim_blanks(text.substr(0, text.find_first_of("\r\n"))) == "{";
    }
    if (!sample.peek().empty() || std::ssize(text) < bytes) break;
  }
  return value;
}

bool is_message(const Json& value) {
  return (value.contains("role") && (value.contains("content") || value.contains("tool_calls"))) ||
         (value.contains("from") && value.contains("value"));
}
bool is_message_list(const Json& value) { return value.is_array() && !value.empty() && is_message(value[0]); }

class JsonReader {
 public:
  explicit JsonReader(RowSource& source) : source_(source), input_(source.input) {}

  void read() {
    if (!next_mark(input_)) return;
    const NextValue first = look_at_value(input_);
    const Json& outline = first.outline;
    if (outline.is_array() && !is_message_list(outline)) {
      do {
        read_items();
      } while (next_mark(input_) == '[');
    } else if (!outline.is_object() || outline.empty() || !first.is_last || !read_table_object(outline)) {
      first.spans_lines ? read_sequence() : read_lines();
    }
    if (next_mark(input_)) fail_on_mark(input_, "nothing after the list of rows");
  }

 private:
  bool is_row(const Json& value) const {
    if (!value.is_object()) return is_message_list(value);
    std::vector<std::string> keys;
    for (const auto& item : value.items()) keys.push_back(item.key());
    return !value.contains("role") && !value.contains("from") && count_known_names(keys, source_.columns) > 0;
  }

  bool is_row_list(const Json& value) const { return value.is_array() && !value.empty() && is_row(value[0]); }
  bool wraps_row_list(const Json& value) const {
    return value.is_object() && !is_row(value) &&
           std::any_of(value.begin(), value.end(), [&](const Json& inner) { return is_row_list(inner); });
  }

  // Returns false, with nothing taken, if the file's only object is itself a row.
  bool read_table_object(const Json& outline) {
    const auto all = [&](auto test) { return std::all_of(outline.begin(), outline.end(), test); };
    const Json& first = outline.front();
    const auto indexed_alike = [&](const Json& column) {
      return column.is_object() && !column.empty() && column.begin().key() == first.begin().key();
    };
    const auto plain_list = [&](const Json& column) {
      return column.is_array() && !column.empty() && !column[0].is_object();
    };
    const auto list_of_objects = [&](const Json& value) {
      return value.is_array() && !value.empty() && value[0].is_object() && !is_message(value[0]);
    };
    Json beside_lists = Json::object();
    std::vector<std::string> row_lists, other_lists;
    for (const auto& [key, value] : outline.get_ref<const Json::object_t&>()) {
      const bool holds_rows = is_row_list(value) || wraps_row_list(value);
      if (holds_rows) row_lists.push_back(key);
      if (!holds_rows) beside_lists[key] = nullptr;
      if (list_of_objects(value)) other_lists.push_back(key);
    }
    if (outline.contains("columns") && outline.contains("data") && outline["data"].is_array() &&
        plain_list(outline["columns"]) && !is_row(outline)) {
      read_named_lists();
    } else if (!is_row(outline) && is_row(first) && all([](const Json& row) { return row.is_object(); })) {
      read_items();
    } else if ((all(indexed_alike) && (is_row(outline) || first.contains("0"))) ||
               (all(plain_list) && (is_row(outline) || row_lists.empty()))) {
      read_columns();
    } else if (!row_lists.empty() && !is_row(beside_lists)) {
      read_wrapped(row_lists);
    } else if (!other_lists.empty() && !is_row(outline)) {
      read_wrapped({other_lists.back()});  // for an error that names the keys of its rows
    } else {
      return false;
    }
    return true;
  }

  void add_json(std::string_view text, int64_t line) {
    if (source_.accepts_bytes(text, line)) source_.sink.add_json(text, line);
  }

  void read_row() {
    const int64_t line = input_.line();
    add_json(take_json_value(input_), line);
  }

  void read_items() {
    if (next_mark(input_) != '[' && next_mark(input_) != '{') fail_on_mark(input_, "a list of rows");
    for_each_value(input_, [&](const std::string&) { read_row(); });
  }

  // Rows that follow one another, as jq prints them.
  void read_sequence() {
    while (next_mark(input_)) {
      read_row();
      take_mark(input_, ',');
    }
  }

  void read_lines() {
    for (std::string line; next_mark(input_);) {
      const int64_t number = input_.line();
      input_.read_line(line);
      // `cat` puts two rows on a line where a file lacks its last line ending.
      for (std::string_view text = trim_blanks(line); !text.empty();) {
        const size_t length = ValueScanner().scan(text);
        std::string_view rest = trim_blanks(text.substr(length));
        rest = utf8::without_byte_order_mark(trim_blanks(rest.substr(rest.starts_with(',') ? 1 : 0)));
        if (starts_with_comment(rest)) rest = {};
        const bool ends_row = length > 0 && (rest.empty() || rest.starts_with('{'));
        add_json(ends_row ? text.substr(0, length) : text, number);
        text = ends_row ? rest : std::string_view();
      }
    }
  }

  // {"data": [ROW, ...], "version": 1}, or that inside another object. Lists that the outline did not reach
  // are looked at as they come.
  void read_wrapped(const std::vector<std::string>& lists) {
    std::vector<std::string> read;
    for_each_value(input_, [&](const std::string& key) {
      if (std::ranges::count(lists, key) > 0 || is_list_of_rows_next()) {
        read.push_back(key);
        if (read.size() > 1 && split_named_by(key) != split_named_by(read[0])) {
          fail("{}:{}: the file holds the splits {} and {}; save each in a file of its own", input_.name(),
               input_.line(), quote(read[0]), quote(key));
        }
        next_mark(input_) == '{' ? read_wrapped({}) : read_items();
      } else if (is_one_of(plain_name(key), kSystemNames) || plain_name(key) == "instruction" ||
                 key == "tools") {
        fail(
            "{}:{}: {} stands beside the list of rows, where it would be lost; put it in each row, or remove "
            "it",
            input_.name(), input_.line(), quote(key));
      } else {
        take_json_value(input_);
      }
    });
  }

  bool is_list_of_rows_next() {
    return next_mark(input_) == '[' && is_row_list(look_at_value(input_).outline);
  }

  // pandas' orient="split": {"columns": [NAME, ...], "data": [[VALUE, ...], ...]}.
  void read_named_lists() {
    std::vector<std::string> names;
    const auto read_list = [&](const std::string&) {
      const int64_t line = input_.line();
      if (next_mark(input_) != '[') fail_on_mark(input_, "a list of values");
      std::string members;
      size_t count = 0;
      for_each_value(input_, [&](const std::string&) {
        const std::string value = take_json_value(input_);
        if (count < names.size()) members += fmt::format("{}:{},", names[count], value);
        input_.check_row_size(members.size(), line);
        ++count;
      });
      if (count == names.size()) {
        add_members(members, line);
        return;
      }
      source_.sink.add_broken(
          fmt::format("{}:{}: expected {} values, as in the \"columns\" before them, found {}", input_.name(),
                      line, names.size(), count));
    };
    for_each_value(input_, [&](const std::string& key) {
      if (next_mark(input_) != '[' && next_mark(input_) != '{') {
        take_json_value(input_);
      } else if (key == "data") {
        for_each_value(input_, read_list);
      } else {
        for_each_value(input_, [&](const std::string&) {
          std::string value = take_json_value(input_);
          if (key == "columns" && names.size() <= kMaxOrderedKeys) names.push_back(std::move(value));
        });
      }
    });
  }

  // {NAME: {INDEX: VALUE, ...}, ...}, which pandas writes by default, or {NAME: [VALUE, ...], ...}.
  void read_columns() {
    constexpr int64_t kBytesPerValue = 32;  // for its row and index
    struct PartialRow {
      std::string members;
      int64_t line;
    };
    std::vector<PartialRow> rows;
    std::unordered_map<std::string, size_t> places;
    std::optional<size_t> length;  // of the first column
    int64_t bytes = 0;
    for_each_value(input_, [&](const std::string& column) {
      const bool is_list = next_mark(input_) == '[';
      if (!is_list && next_mark(input_) != '{') fail_on_mark(input_, "a column of values");
      const std::string name = to_text(column);
      size_t count = 0;
      for_each_value(input_, [&](const std::string& index) {
        const size_t place = is_list ? count : places.emplace(index, rows.size()).first->second;
        ++count;
        if (place == rows.size()) rows.push_back({"", input_.line()});
        const std::string member = fmt::format("{}:{},", name, take_json_value(input_));
        rows[place].members += member;
        bytes += std::ssize(member) + std::ssize(index) + kBytesPerValue;
        if (bytes > kMaxColumnsBytes) {
          fail(
              "{}: a table stored column by column is limited to {}; save it as JSON Lines, with pandas' "
              "to_json(orient=\"records\", lines=True)",
              input_.name(), format_bytes(kMaxColumnsBytes));
        }
      });
      if (!length) length = count;
      if (is_list && count != *length) {
        fail("{}:{}: expected {} values in {}, as in the first column, found {}", input_.name(),
             input_.line(), *length, quote(column), count);
      }
    });
    for (const PartialRow& row : rows) add_members(row.members, row.line);
  }

  // Each member ends with a comma.
  void add_members(std::string_view members, int64_t line) {
    add_json(fmt::format("{{{}}}", members.substr(0, members.rfind(','))), line);
  }

  RowSource& source_;
  TextInput& input_;
};

}  // namespace

Json parse_row(std::string_view text, std::string_view file, int64_t line, const ColumnMap& columns) {
  Json row = parse_loose_json(text, file, line, columns);
  if (is_message_list(row)) row = {{"messages", std::move(row)}};
  if (!row.is_object()) fail("{}:{}: expected a JSON object, found {}", file, line, row.type_name());
  return row;
}

void read_json_rows(RowSource& source) { JsonReader(source).read(); }

}  // namespace temper
