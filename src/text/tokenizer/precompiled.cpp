#include <utf8proc.h>

#include <cstring>
#include <memory>
#include <optional>

#include "base/utf8.h"
#include "text/tokenizer/normalizer.h"

namespace temper {
namespace {

constexpr size_t kLongestWholeGrapheme = 5;  // bytes; a longer one is replaced character by character

class CharacterMap {
 public:
  explicit CharacterMap(std::string_view table) {
    uint32_t bytes = 0;
    if (table.size() >= sizeof bytes) std::memcpy(&bytes, table.data(), sizeof bytes);
    if (bytes == 0 || bytes % sizeof(uint32_t) != 0 || bytes > table.size() - sizeof bytes)
      fail("precompiled_charsmap is damaged: its {} bytes cannot hold a trie of {}", table.size(), bytes);
    units_.resize(bytes / sizeof(uint32_t));
    std::memcpy(units_.data(), table.data() + sizeof bytes, bytes);
    replacements_ = table.substr(sizeof bytes + bytes);
    if (!utf8::is_valid(replacements_))
      fail("precompiled_charsmap is damaged: its replacements are not UTF-8");
  }

  // The replacement of the shortest rule that `key` starts with.
  std::optional<std::string_view> find(std::string_view key) const {
    size_t node = offset_of(unit(0));
    for (const char letter : key.substr(0, key.find('\0'))) {
      const auto byte = static_cast<uint8_t>(letter);
      node ^= byte;
      const uint32_t child = unit(node);
      if ((child & (kIsValue | kLabel)) != byte) break;
      node ^= offset_of(child);
      if ((child & kHasValue) != 0) return replacement_at(unit(node) & ~kIsValue);
    }
    return std::nullopt;
  }

 private:
  // A unit is a value, or else has a label and the offset of its children, which bit 9 multiplies by 256.
  static constexpr uint32_t kLabel = 0xFF;
  static constexpr uint32_t kHasValue = 1U << 8;
  static constexpr uint32_t kIsValue = 1U << 31;
  static size_t offset_of(uint32_t unit) { return size_t{unit >> 10} << ((unit >> 9 & 1) * 8); }

  uint32_t unit(size_t index) const {
    if (index >= units_.size())
      fail("the tokenizer's precompiled_charsmap is damaged: it leads to unit {} of {}", index,
           units_.size());
    return units_[index];
  }

  std::string_view replacement_at(size_t at) const {
    if (at >= replacements_.size() || utf8::is_continuation(replacements_[at]))
      fail("the tokenizer's precompiled_charsmap is damaged: no replacement starts at byte {}", at);
    return replacements_.c_str() + at;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

void append_grapheme(const CharacterMap& map, const TrackedText& text, ByteRange grapheme,
                     TrackedText& result) {
  const auto replace = [&](ByteRange part) {
    const std::optional<std::string_view> replacement = map.find(text.bytes(part));
    if (replacement) result.append(*replacement, text.origin(part));
    return replacement.has_value();
  };
  if (grapheme.size() <= kLongestWholeGrapheme && replace(grapheme)) return;
  for (size_t at = grapheme.begin; at < grapheme.end;) {
    const size_t begin = at;
    utf8::next(text.bytes(), at);
    if (!replace({begin, at})) result.append(text, {begin, at});
  }
}

}  // namespace

Normalizer precompiled_normalizer(std::string_view table) {
  return [map = std::make_shared<const CharacterMap>(table)](const TrackedText& text) {
    TrackedText result = text.empty_like();
    size_t grapheme = 0;
    int32_t previous = 0;
    int32_t state = 0;
    for (size_t at = 0; at < text.size();) {
      const size_t begin = at;
      const auto code = static_cast<int32_t>(utf8::next(text.bytes(), at));
      if (begin > 0 && utf8proc_grapheme_break_stateful(previous, code, &state)) {
        append_grapheme(*map, text, {grapheme, begin}, result);
        grapheme = begin;
        state = 0;
      }
      previous = code;
    }
    append_grapheme(*map, text, {grapheme, text.size()}, result);
    return result;
  };
}

}  // namespace temper
