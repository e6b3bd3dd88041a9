#include "base/quote.h"

#include "base/json.h"
#include "base/utf8.h"

namespace temper {
namespace {

// C0, DEL and C1; Unicode's Bidi_Control; and its line and paragraph separators.
bool is_terminal_control(char32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code <= 0x9F) || code == 0x61C ||
         code == 0x200E || code == 0x200F || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string shorten(std::string_view text, size_t max_bytes) {
  std::string start(text.substr(0, max_bytes));
  const bool whole = start.size() == text.size();
  return utf8::take_text(start, whole) + (whole ? "" : "...");
}

std::string either(const std::vector<std::string>& choices) {
  std::string text;
  for (size_t i = 0; i < choices.size(); ++i)
    text += (i == 0 ? "" : i + 1 < choices.size() ? ", " : " or ") + choices[i];
  return text;
}

std::string quote(std::string_view text, size_t max_bytes) { return to_text(Json(shorten(text, max_bytes))); }

std::string escape_controls(std::string_view text, std::u32string_view also) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, bytes] = utf8::first_character(text);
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
