#include "base/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace temper::utf8 {
namespace {

// Whether more bytes could make a character of `start`. Of the bytes that may follow, 0x80 or 0xBF is always
// one.
bool can_be_finished(std::string_view start) {
  for (const char filler : {'\x80', '\xBF'}) {
    if (first_character(std::string(start).append(3, filler)).bytes > start.size()) return true;
  }
  return false;
}

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

}  // namespace

Character first_character(std::string_view bytes) {
  if (!bytes.empty() && static_cast<uint8_t>(bytes[0]) < 0x80) return {static_cast<char32_t>(bytes[0]), 1};
  int32_t code = 0;
  const auto length =
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()), std::ssize(bytes), &code);
  return length > 0 ? Character{static_cast<char32_t>(code), static_cast<size_t>(length)} : Character{};
}

size_t valid_length(std::string_view bytes) {
  for (size_t at = 0;;) {
    while (at < bytes.size() && static_cast<uint8_t>(bytes[at]) < 0x80) ++at;
    const size_t length = first_character(bytes.substr(at)).bytes;
    if (length == 0) return at;
    at += length;
  }
}

size_t count_characters(std::string_view bytes) {
  return bytes.size() - std::ranges::count_if(bytes, is_continuation);
}

std::string take_text(std::string& bytes, bool last) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const size_t valid = valid_length(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty() || (!last && rest.size() < 4 && can_be_finished(rest))) break;
    size_t broken = 1;
    while (broken < rest.size() && can_be_finished(rest.substr(0, broken + 1))) ++broken;
    text += kReplacement;
    rest.remove_prefix(broken);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string encode(char32_t code) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(code), bytes.data())};
}

char32_t next(std::string_view text, size_t& at) {
  const auto [code, bytes] = first_character(text.substr(at));
  TEMPER_ASSERT(bytes > 0);
  at += bytes;
  return code;
}

size_t previous(std::string_view text, size_t at) {
  --at;
  while (is_continuation(text[at])) --at;
  return at;
}

size_t leading_space(std::string_view text) {
  size_t end = 0;
  for (size_t at = 0; at < text.size() && is_space(next(text, at));) end = at;
  return end;
}

size_t trailing_space(std::string_view text) {
  size_t begin = text.size();
  while (begin > 0) {
    const size_t before = previous(text, begin);
    if (size_t at = before; !is_space(next(text, at))) break;
    begin = before;
  }
  return text.size() - begin;
}

std::string_view trim(std::string_view bytes) {
  if (!is_valid(bytes)) return bytes;
  bytes.remove_prefix(leading_space(bytes));
  return bytes.substr(0, bytes.size() - trailing_space(bytes));
}

}  // namespace temper::utf8
