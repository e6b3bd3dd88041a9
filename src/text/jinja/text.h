#pragma once

#include <cstdint>
#include <string_view>

#include "base/utf8.h"
#include "text/jinja/arena.h"

// UTF-8 strings that know, byte by byte, whether they came from users' data.
namespace temper::jinja {

constexpr size_t kNotFound = std::string_view::npos;

// Strings share a buffer: bytes below `used` never change, and a string that ends there may grow in place.
// That keeps `ns.text = ns.text + more` linear.
struct TextBuffer {
  char* bytes;
  char* marks;  // 1 for each byte of users' data, otherwise 0
  size_t used, capacity;
};

struct Str {
  std::string_view text;
  TextBuffer* buffer = nullptr;  // null where `text` lies in the template or the input
  bool from_data = false;        // the mark of every byte, where there is no buffer
  bool markup = false;           // Jinja's Markup, from `safe`: `+` escapes the other side as HTML

  size_t size() const { return text.size(); }
  bool empty() const { return text.empty(); }
  Str sub(size_t at, size_t count = kNotFound) const {
    return {text.substr(at, count), buffer, from_data, markup};
  }
  const char* marks() const { return buffer->marks + (text.data() - buffer->bytes); }
  bool is_data(size_t at) const { return buffer ? marks()[at] != 0 : from_data; }
};

class Writer {
 public:
  explicit Writer(Arena& arena) : arena_(arena) {}

  Writer& add(const Str& more);
  Writer& add(std::string_view more, bool from_data = false);  // copies
  Writer& repeat(const Str& more, int64_t count);

  Str str(bool markup = false) const { return {str_.text, str_.buffer, str_.from_data, markup}; }
  Arena& arena() const { return arena_; }

 private:
  void copy(const Str& more);

  Arena& arena_;
  Str str_;
};

// A byte sequence that is not UTF-8 reads as U+FFFD.
struct Char {
  int32_t code;
  size_t size;  // bytes
};
Char char_at(std::string_view text, size_t at);
Char char_before(std::string_view text, size_t end);
using utf8::encode;
size_t count_chars(std::string_view text);
size_t offset_of_char(std::string_view text, size_t index);  // the text's size, past its end

// These follow Python's str methods.
bool is_space(int32_t code);
bool is_line_break(int32_t code);
bool is_printable(int32_t code);
bool is_letter(int32_t code);
bool is_decimal(int32_t code);
bool is_digit(int32_t code);
bool is_lower(int32_t code);
bool is_upper(int32_t code);
bool is_cased(int32_t code);

size_t find_first(Arena& arena, std::string_view text, std::string_view part, size_t from = 0);
size_t find_last(Arena& arena, std::string_view text, std::string_view part);

enum class Sides { kLeft, kRight, kBoth };
Str strip(Arena& arena, Str text, const Str* chars, Sides sides);  // null `chars`: white space
Str replace(Arena& arena, const Str& text, const Str& old, const Str& with, int64_t limit);  // < 0: all

// kTitle is str.title(), whose words are runs of letters. kWords is Jinja's `title` filter, whose words
// start after white space, a hyphen or an opening bracket.
enum class Case { kLower, kUpper, kCapitalize, kTitle, kWords };
Str change_case(Arena& arena, const Str& text, Case wanted);

Str escape_html(Arena& arena, const Str& text);

}  // namespace temper::jinja
