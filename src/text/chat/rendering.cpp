#include "text/chat/rendering.h"

#include <algorithm>

#include "base/utf8.h"

namespace temper {
namespace {

auto first_ending_after(const std::vector<ByteRange>& ranges, size_t at) {
  return std::ranges::partition_point(ranges, [&](ByteRange range) { return range.end <= at; });
}

}  // namespace

std::string_view Rendering::markup_at(size_t at) const {
  const auto next = first_ending_after(plain, at);
  const size_t end = next == plain.end() ? text.size() : std::max<size_t>(at, next->begin);
  return std::string_view(text).substr(at, end - at);
}

std::string_view Rendering::markup_after(std::string_view plain_text) const {
  const size_t at = text.rfind(plain_text);
  return at == std::string::npos ? "" : markup_at(at + plain_text.size());
}

Rendering Rendering::part(size_t begin, size_t end) const {
  end = std::min(end, text.size());
  Rendering result{text.substr(begin, end - begin), {}};
  for (auto range = first_ending_after(plain, begin);
       begin < end && range != plain.end() && range->begin < end; ++range)
    result.plain.emplace_back(std::max<size_t>(range->begin, begin) - begin,
                              std::min<size_t>(range->end, end) - begin);
  return result;
}

void Rendering::append(const Rendering& more) {
  for (const ByteRange range : more.plain)
    plain.emplace_back(text.size() + range.begin, text.size() + range.end);
  text += more.text;
}

void Rendering::append_plain(std::string_view more) {
  if (!more.empty()) plain.emplace_back(text.size(), text.size() + more.size());
  text += more;
}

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

std::string without_blanks(std::string text) {
  std::erase_if(text, [](char c) { return kBlanks.find(c) != std::string_view::npos; });
  return text;
}

TagMatch find_tag(std::string_view text, std::span<const std::string> tags) {
  TagMatch match{text.size()};
  size_t longest = 0;
  for (size_t i = 0; i < tags.size(); ++i) {
    if (const size_t at = text.find(tags[i]); at < match.at) match = {at, i};
    longest = std::max(longest, tags[i].size());
  }
  if (match.tag) return match;
  const auto starts_here = [&](const std::string& tag) { return tag.starts_with(text.substr(match.at)); };
  match.at -= std::min(longest, text.size());
  while (match.at < text.size() && std::ranges::none_of(tags, starts_here)) ++match.at;
  return match;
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
