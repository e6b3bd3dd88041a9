#include "text/chat/markup.h"

#include <algorithm>

#include "base/utf8.h"

namespace temper {

std::vector<std::string_view> tags_in(std::string_view text) {
  std::vector<std::string_view> tags;
  for (size_t begin = 0; (begin = text.find_first_of("<[", begin)) != std::string_view::npos;) {
    const size_t end = text.find_first_of(text[begin] == '<' ? "<>\n" : "[]\n", begin + 1);
    if (end == std::string_view::npos || text[end] == '\n' || text[end] == text[begin]) {
      ++begin;
      continue;
    }
    tags.push_back(text.substr(begin, end + 1 - begin));
    begin = end + 1;
  }
  return tags;
}

size_t shared_length(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

size_t shared_markup(std::string_view a, std::string_view b) {
  const size_t shared = utf8::valid_length(a.substr(0, shared_length(a, b)));
  for (const std::string_view tag : tags_in(a)) {
    const size_t begin = tag.data() - a.data();
    if (begin < shared && shared < begin + tag.size()) return begin;
  }
  return shared;
}

}  // namespace temper
