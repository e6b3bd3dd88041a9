#include "infer/text/stop_strings.h"

#include <algorithm>

namespace temper {

std::string StopStrings::push(std::string_view chunk) {
  if (found_) return "";
  std::string text = finish().append(chunk);
  size_t cut = std::string::npos;
  for (const std::string& stop : stops_) cut = std::min(cut, text.find(stop));
  found_ = cut != std::string::npos;
  if (!found_) {
    const auto starts_at_cut = [&](const std::string& stop) {
      return stop.starts_with(std::string_view(text).substr(cut));
    };
    for (cut = 0; cut < text.size() && std::none_of(stops_.begin(), stops_.end(), starts_at_cut);) ++cut;
    held_ = text.substr(cut);
  }
  text.resize(cut);
  return text;
}

}  // namespace temper
