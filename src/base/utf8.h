#pragma once

#include <string>
#include <string_view>

namespace temper::utf8 {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";  // U+FFFD
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the bytes start with a broken or unfinished sequence
};

Character first_character(std::string_view bytes);

// The length of the longest prefix that is valid UTF-8.
size_t valid_length(std::string_view bytes);
inline bool is_valid(std::string_view bytes) { return valid_length(bytes) == bytes.size(); }

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

constexpr bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }
size_t count_characters(std::string_view bytes);

// Takes what can be decoded off the front of `bytes`, with U+FFFD for each broken sequence. Unless `last`, an
// unfinished character stays in `bytes`.
std::string take_text(std::string& bytes, bool last);

std::string encode(char32_t code);

// The functions below need valid UTF-8.

// The character at `at`, which then moves past it.
char32_t next(std::string_view text, size_t& at);
// Where the character before `at` starts.
size_t previous(std::string_view text, size_t at);
// The bytes of Unicode white space at either end.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

// Without Unicode white space at either end. Bytes that are not valid UTF-8 are returned as they are.
std::string_view trim(std::string_view bytes);

}  // namespace temper::utf8
