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

}  // namespace temper
