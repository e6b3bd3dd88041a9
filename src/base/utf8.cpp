#include "base/utf8.h"

#include <utf8proc.h>

#include <array>

#include "base/error.h"

namespace temper::utf8 {
namespace {

// The length of the character at `at`, or a negative number if it is broken or unfinished.
int64_t read(std::string_view bytes, size_t at, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data() + at), std::ssize(bytes) - at, &code);
}

// Whether more bytes could make a character of `start`. Of the bytes that may follow, 0x80 or 0xBF is always
// one.
bool can_be_finished(std::string_view start) {
  int32_t code = 0;
  for (const char filler : {'\x80', '\xBF'}) {
    if (read(std::string(start).append(3, filler), 0, code) > std::ssize(start)) return true;
  }
  return false;
}

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

}  // namespace

size_t valid_length(std::string_view bytes) {
  size_t at = 0;
  int32_t code = 0;
  while (at < bytes.size()) {
    const int64_t length = read(bytes, at, code);
    if (length < 0) break;
    at += length;
  }
  return at;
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
  int32_t code = 0;
  const int64_t length = read(text, at, code);
  TEMPER_ASSERT(length > 0);
  at += length;
  return code;
}

size_t previous(std::string_view text, size_t at) {
  --at;
  while ((text[at] & 0xC0) == 0x80) --at;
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

}  // namespace temper::utf8
