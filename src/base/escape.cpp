#include "base/escape.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>

namespace temper {
namespace {

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not start with one
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    const auto next = static_cast<uint8_t>(text[i]);
    if (std::countl_one(next) != 1) return {};
    code = code << 6U | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 3> kLeastCode{0x80, 0x800, 0x10000};  // of 2, 3 and 4 bytes
  const bool is_valid =
      code >= kLeastCode.at(bytes - 2) && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return is_valid ? Character{code, bytes} : Character{};
}

// C0, DEL and C1; Unicode's Bidi_Control; and its line and paragraph separators.
bool is_terminal_control(char32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code <= 0x9F) || code == 0x61C ||
         code == 0x200E || code == 0x200F || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string escape_controls(std::string_view text, std::u32string_view also) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (bytes == 0) {
      shown += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if (is_terminal_control(code) || also.find(code) != std::u32string_view::npos) {
      shown += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      shown += text.substr(0, bytes);
    }
    text.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return shown;
}

}  // namespace temper
