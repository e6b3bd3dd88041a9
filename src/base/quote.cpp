#include "base/quote.h"

#include "base/json.h"
#include "base/utf8.h"

namespace temper {

std::string quote(std::string_view text) {
  constexpr size_t kMaxBytes = 60;
  std::string start(text.substr(0, kMaxBytes));
  const bool whole = start.size() == text.size();
  return to_text(Json(utf8::take_text(start, whole) + (whole ? "" : "...")));
}

std::string either(const std::vector<std::string>& choices) {
  std::string text;
  for (size_t i = 0; i < choices.size(); ++i)
    text += (i == 0 ? "" : i + 1 < choices.size() ? ", " : " or ") + choices[i];
  return text;
}

}  // namespace temper
