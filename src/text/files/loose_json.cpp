#include "text/files/loose_json.h"

#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "base/utf8.h"

namespace temper {
namespace {

// Rewrites the looser notation as JSON, line for line. What it does not know it copies, for the parser to
// refuse.
class JsonRewriter {
 public:
  explicit JsonRewriter(std::string_view text) : rest_(text) {
    while (!rest_.empty()) step();
    if (comma_waits_) json_ += ',';
  }
  const std::string& json() const { return json_; }

 private:
  std::string_view take(size_t count) {
    const std::string_view part = rest_.substr(0, count);
    rest_.remove_prefix(part.size());
    return part;
  }

  void step() {
    const char c = rest_.front();
    if (std::isspace(static_cast<unsigned char>(c)) != 0) {
      json_ += take(1);
    } else if (rest_.starts_with("\xC2\xA0")) {  // a no-break space, as web pages give
      take(2);
    } else if (rest_.starts_with("//")) {
      take(rest_.find_first_of("\r\n"));
    } else if (c == '"' || c == '\'') {
      copy_string();
    } else if (std::isalpha(static_cast<unsigned char>(c)) != 0) {
      copy_word();
    } else if (c == ',' && !comma_waits_) {
      comma_waits_ = true;
      take(1);
    } else {
      take(1);
      copy_mark(c);
    }
  }

  void put(std::string_view token) {
    if (std::exchange(comma_waits_, false)) json_ += ',';
    json_ += token;
    after_closer_ = false;
  }

  void copy_mark(char c) {
    if (c == '[' || c == '{' || c == '(') {
      if (c == '(') is_call_.push_back(false);
      comma_waits_ = comma_waits_ || after_closer_;  // numpy puts no commas between an array's items
      put(c == '{' ? "{" : "[");
    } else if (c == ']' || c == '}' || (c == ')' && !is_call_.empty())) {
      comma_waits_ = false;
      if (c != ')' || !is_call_.back()) json_ += c == '}' ? '}' : ']';
      if (c == ')') is_call_.pop_back();
      after_closer_ = true;
    } else {
      put({&c, 1});
    }
  }

  void copy_word() {
    const auto end = std::ranges::find_if(
        rest_, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_' && c != '.'; });
    const std::string_view word = take(end - rest_.begin());
    if (rest_.starts_with('(') && (word == "array" || word == "list" || word.starts_with("np."))) {
      take(1);
      is_call_.push_back(true);
    } else if (word == "dtype" && !is_call_.empty() && is_call_.back()) {
      take(rest_.find(')'));
    } else if (word == "None" || word == "NaN" || word == "nan") {
      put("null");
    } else if (word == "True" || word == "False") {
      put(word == "True" ? "true" : "false");
    } else {
      put(word);
    }
  }

  void copy_string() {
    const char closer = take(1).front();
    put("\"");
    while (!rest_.empty()) {
      const char c = take(1).front();
      if (c == closer) {
        json_ += '"';
        return;
      }
      if (c == '\\') {
        copy_escape();
      } else if (c == '"' || c == '\t') {
        json_ += c == '"' ? "\\\"" : "\\t";
      } else {
        json_ += c;
      }
    }
  }

  void copy_escape() {
    const std::string_view letter = take(1);
    const std::string_view digits = rest_.substr(0, 8);
    const int64_t code = letter == "U" && digits.size() == 8 ? parse_count(digits, 16).value_or(0) : 0;
    if (letter == "'") {
      json_ += '\'';
    } else if (letter == "x") {
      json_ += "\\u00";
    } else if (code > 0xFFFF && code <= 0x10FFFF) {
      take(digits.size());
      json_ += utf8::encode(code);
    } else {
      json_.append("\\").append(letter);
    }
  }

  std::string_view rest_;
  std::string json_;
  std::vector<bool> is_call_;  // of each open parenthesis; else it is a tuple
  bool comma_waits_ = false, after_closer_ = false;
};

}  // namespace

std::string strict_json(std::string_view loose) { return JsonRewriter(loose).json(); }

size_t ValueScanner::scan(std::string_view bytes) {
  size_t count = 0;
  for (; count < bytes.size() && !done_; ++count) {
    if (closer_ == '"' && previous_ != '\\') {  // most bytes are a string's plain text
      while (count + 1 < bytes.size() && bytes[count] != '"' && bytes[count] != '\\') ++count;
    }
    const char c = bytes[count];
    const char previous = std::exchange(previous_, c);
    const bool closes = c == ']' || c == '}' || (in_call_ && c == ')');
    if (closer_ != '\0' && closer_ != '\n' && previous == '\\') {
      previous_ = '\0';
    } else if (closer_ != '\0') {
      if (c == closer_ || (closer_ == '\n' && c == '\r')) closer_ = '\0';
    } else if (depth_ == 0 && (c == ',' || c == ':' || closes)) {
      done_ = true;
      break;
    } else if (c == '{' || c == '[' || (in_call_ && c == '(')) {
      ++depth_;
    } else if (closes) {
      done_ = --depth_ == 0;
    } else if (c == '"' || (c == '\'' && std::isalpha(static_cast<unsigned char>(previous)) == 0)) {
      closer_ = c;
    } else if (c == '/' && previous == '/') {
      closer_ = '\n';
    }
  }
  return count;
}

}  // namespace temper
