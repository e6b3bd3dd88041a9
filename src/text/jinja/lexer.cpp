#include <charconv>
#include <optional>

#include "text/jinja/syntax.h"

namespace temper::jinja {
namespace {

constexpr size_t kMaxMessageChars = 500;
constexpr std::string_view kDigits = "0123456789";

// Every line ends in \n, except that a final line break is dropped.
std::string normalise_newlines(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

size_t skip_spaces(std::string_view text, size_t at) {
  while (at < text.size() && is_space(char_at(text, at).code)) at += char_at(text, at).size;
  return at;
}

std::string_view without_trailing_spaces(std::string_view text) {
  while (!text.empty() && is_space(char_before(text, text.size()).code)) {
    text.remove_suffix(char_before(text, text.size()).size);
  }
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, std::string_view name) : source_(source), name_(name) {}

  std::vector<Token> run() {
    if (!utf8::is_valid(source_)) {
      move_to(utf8::valid_length(source_));
      refuse("the template is not valid UTF-8");
    }
    while (at_ < source_.size()) {
      size_t open = source_.find('{', at_);
      while (open != kNotFound && !is_one_of(open + 1, "{%#")) open = source_.find('{', open + 1);
      read_text(std::min(open, source_.size()));
      if (open != kNotFound) read_tag();
    }
    add(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void refuse(std::string_view message) const { fail_at(name_, line_, message); }
  bool is_one_of(size_t at, std::string_view chars) const {
    return at < source_.size() && chars.find(source_[at]) != kNotFound;
  }
  bool has(size_t at, std::string_view text) const { return source_.substr(at).starts_with(text); }
  void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, line_, std::string(text)}); }
  void move_to(size_t at) {
    line_ += static_cast<int>(std::count(source_.begin() + at_, source_.begin() + at, '\n'));
    at_ = at;
  }

  // Reads up to the tag at `open`, which may ask for the white space before it to go.
  void read_text(size_t open) {
    std::string_view text = source_.substr(at_, open - at_);
    if (is_one_of(open + 2, "-")) {
      text = without_trailing_spaces(text);
    } else if (is_one_of(open + 1, "%#") && !is_one_of(open + 2, "+")) {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && skip_spaces(text, line_start) == text.size()) text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Token::Kind::kText, text);
    move_to(open);
  }

  size_t after_opening(size_t open) const { return open + (is_one_of(open + 2, "+-") ? 3 : 2); }

  // If the delimiter `close` is at `at`, where the text after it resumes.
  std::optional<size_t> after_closing(size_t at, std::string_view close) const {
    const bool is_block = close != "}}";
    if (is_one_of(at, "-") && has(at + 1, close)) return skip_spaces(source_, at + 3);
    if (is_block && is_one_of(at, "+") && has(at + 1, close)) return at + 3;
    if (has(at, close)) return at + (is_block && is_one_of(at + 2, "\n") ? 3 : 2);
    return std::nullopt;
  }

  // If the tag at `open` holds only `word`, the position of its closing delimiter.
  std::optional<size_t> match_word_tag(size_t open, std::string_view word) const {
    const size_t start = skip_spaces(source_, after_opening(open));
    if (!has(open, "{%") || !has(start, word)) return std::nullopt;
    const size_t close = skip_spaces(source_, start + word.size());
    return after_closing(close, "%}") ? std::optional(close) : std::nullopt;
  }

  void read_tag() {
    if (const std::optional<size_t> close = match_word_tag(at_, "raw"); close && !has(*close, "+")) {
      move_to(has(*close, "%}") ? *close + 2 : *after_closing(*close, "%}"));  // keeps a line break
      read_raw();
    } else if (has(at_, "{#")) {
      size_t at = after_opening(at_);
      for (; !after_closing(at, "#}"); ++at) {
        if (at == source_.size()) refuse("the comment is not closed");
      }
      move_to(*after_closing(at, "#}"));
    } else {
      read_code(has(at_, "{%"));
    }
  }

  void read_raw() {
    for (size_t open = at_; (open = source_.find("{%", open)) != kNotFound; ++open) {
      if (const std::optional<size_t> close = match_word_tag(open, "endraw")) {
        read_text(open);
        move_to(*after_closing(*close, "%}"));
        return;
      }
    }
    refuse("'raw' is not closed");
  }

  void read_code(bool is_tag) {
    const std::string_view close = is_tag ? "%}" : "}}";
    const int first_line = line_;
    add(is_tag ? Token::Kind::kTagBegin : Token::Kind::kOutputBegin, source_.substr(at_, 2));
    move_to(after_opening(at_));
    int open_braces = 0;  // `}}` may also close two dicts
    while (true) {
      move_to(skip_spaces(source_, at_));
      if (at_ == source_.size())
        fail_at(name_, first_line, fmt::format("the tag has no closing '{}'", close));
      if (const std::optional<size_t> end = after_closing(at_, close); end && open_braces <= 0) {
        add(is_tag ? Token::Kind::kTagEnd : Token::Kind::kOutputEnd, close);
        move_to(*end);
        return;
      }
      open_braces += int{has(at_, "{")} - int{has(at_, "}")};
      read_token();
    }
  }

  void take(Token::Kind kind, size_t end) {
    add(kind, source_.substr(at_, end - at_));
    at_ = end;
  }

  size_t end_of_name(size_t at) const {
    while (at < source_.size()) {
      const Char c = char_at(source_, at);
      if (c.code != '_' && !is_letter(c.code) && !is_decimal(c.code)) break;
      at += c.size;
    }
    return at;
  }

  void read_token() {
    if (is_one_of(at_, kDigits)) return read_number();
    if (is_one_of(at_, "'\"")) return read_string();
    if (const size_t end = end_of_name(at_); end > at_) return take(Token::Kind::kName, end);
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (has(at_, symbol)) return take(Token::Kind::kSymbol, at_ + 2);
    }
    if (is_one_of(at_, "+-*/%~[](){}<>=.:|,")) return take(Token::Kind::kSymbol, at_ + 1);
    refuse(fmt::format("unexpected character '{}'", source_.substr(at_, char_at(source_, at_).size)));
  }

  size_t end_of_digits(size_t at) const {
    while (is_one_of(at, kDigits) || (is_one_of(at, "_") && is_one_of(at + 1, kDigits))) ++at;
    return at;
  }

  void read_number() {
    const size_t whole_end = end_of_digits(at_);
    size_t end = whole_end;
    if (source_[at_ - 1] != '.') {  // `pairs.0.1` holds two indices
      if (is_one_of(end, ".") && is_one_of(end + 1, kDigits)) end = end_of_digits(end + 1);
      const size_t exponent = end + (is_one_of(end + 1, "+-") ? 2 : 1);
      if (is_one_of(end, "eE") && is_one_of(exponent, kDigits)) end = end_of_digits(exponent);
    }
    if (has(at_, "0") && is_one_of(at_ + 1, "bBoOxX")) refuse("only decimal numbers are supported");
    take(end == whole_end ? Token::Kind::kInteger : Token::Kind::kFloat, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    std::string text;
    size_t at = at_ + 1;
    while (!has(at, source_.substr(at_, 1))) {
      if (at + 1 >= source_.size()) refuse("the string is not closed");
      if (source_[at] == '\\') {
        at = read_escape(at + 1, text);
      } else {
        text += source_[at++];
      }
    }
    add(Token::Kind::kString, text);
    move_to(at + 1);
  }

  // Python's escapes. `at` follows the backslash; returns where the escape ends.
  size_t read_escape(size_t at, std::string& text) const {
    const char c = source_[at];
    if (c == '\n') return at + 1;
    if (const size_t i = std::string_view("\\'\"abfnrtv").find(c); i != kNotFound) {
      text += "\\'\"\a\b\f\n\r\t\v"[i];
      return at + 1;
    }
    if (c == 'N' || char_at(source_, at).code > 0x7f) {
      refuse(fmt::format("the escape '\\{}' is not supported", encode(char_at(source_, at).code)));
    }
    const bool is_octal = is_one_of(at, "01234567");
    const size_t hex_digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (!is_octal && hex_digits == 0) {
      text += '\\';
      return at;
    }
    const std::string_view digits = is_octal ? source_.substr(at, 3) : source_.substr(at + 1, hex_digits);
    uint32_t code = 0;
    const char* end =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, is_octal ? 8 : 16).ptr;
    if (static_cast<size_t>(end - digits.data()) < hex_digits || code > 0x10ffff ||
        (code >= 0xd800 && code < 0xe000)) {
      refuse(fmt::format("the escape '\\{}{}' is not a character", c, digits));
    }
    text += encode(static_cast<int32_t>(code));
    return end - source_.data();
  }

  std::string_view source_;
  std::string_view name_;
  size_t at_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, std::string_view name) {
  if (source.size() > kMaxSourceBytes) {
    fail_at(name, 1, fmt::format("the template is larger than {} MiB", kMaxSourceBytes / kMiB));
  }
  return Lexer(normalise_newlines(source), name).run();
}

void fail_at(std::string_view name, int line, std::string_view message) {
  const size_t size = offset_of_char(message, kMaxMessageChars);
  std::string shown(message.substr(0, size));
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' '; }, ' ');
  fail("{}:{}: {}{}", name, line, shown, size < message.size() ? "..." : "");
}

}  // namespace temper::jinja
