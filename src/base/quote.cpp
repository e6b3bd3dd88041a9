#include "base/quote.h"

#include "base/json.h"
#include "base/utf8.h"

namespace temper {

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

}  // namespace temper
