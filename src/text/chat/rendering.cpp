#include "text/chat/rendering.h"

#include <algorithm>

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

}  // namespace temper
