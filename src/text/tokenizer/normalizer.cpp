#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/utf8.h"

namespace temper {
namespace {

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Whether a decomposed character may be reordered or composed with what comes before it.
bool joins_previous(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  const bool hangul_vowel_or_tail = (code >= 0x1161 && code <= 0x1175) || (code >= 0x11A8 && code <= 0x11C2);
  return (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) || hangul_vowel_or_tail;
}

// Moves a decomposed character and its marks to `result`. utf8proc's own sort of the marks is quadratic.
void flush_cluster(std::vector<int32_t>& cluster, ByteRange origin, bool compose, TrackedText& result) {
  if (cluster.size() > 1) {
    for (auto run = cluster.begin(); run != cluster.end();) {
      const auto end =
          std::find_if(run, cluster.end(), [](int32_t code) { return combining_class(code) == 0; });
      std::stable_sort(run, end,
                       [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
      run = end == cluster.end() ? end : end + 1;
    }
    constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    if (compose) cluster.resize(utf8proc_normalize_utf32(cluster.data(), std::ssize(cluster), kCompose));
  }
  for (const int32_t code : cluster) result.append(utf8::encode(code), origin);
  cluster.clear();
}

}  // namespace

Normalizer unicode_normalizer(UnicodeForm form) {
  return [form](const TrackedText& text) {
    const auto options =
        static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0));
    TrackedText result = text.empty_like();
    std::vector<int32_t> cluster;
    ByteRange origin;
    std::array<int32_t, 32> parts{};  // the longest decomposition has 18
    for (size_t at = 0; at < text.size();) {
      const ByteRange source = text.origin(at);
      const auto code = static_cast<int32_t>(utf8::next(text.bytes(), at));
      const int64_t count = utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
      TEMPER_ASSERT(count > 0 && count <= std::ssize(parts));
      if (!joins_previous(parts[0])) flush_cluster(cluster, origin, form.compose, result);
      origin = {cluster.empty() ? source.begin : origin.begin, source.end};
      cluster.insert(cluster.end(), parts.begin(), parts.begin() + count);
    }
    flush_cluster(cluster, origin, form.compose, result);
    return result;
  };
}

Normalizer prepend_normalizer(std::string prefix) {
  return [prefix = std::move(prefix)](const TrackedText& text) {
    TrackedText result = text.empty_like();
    if (text.size() > 0) result.append(prefix, text.origin(0));
    result.append(text, text.whole());
    return result;
  };
}

Normalizer replace_normalizer(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](const TrackedText& text) {
    TrackedText result = text.empty_like();
    const ByteRange start(text.source().begin, text.source().begin);
    size_t done = 0;
    for (const ByteRange match : pattern.find_all(text.bytes())) {
      result.append(text, {done, match.begin});
      // The last character, as in `tokenizers`: it decides whether Metaspace sees the start of the input.
      result.append(content, match.end == 0 ? start : text.origin(match.end - 1));
      done = match.end;
    }
    result.append(text, {done, text.size()});
    return result;
  };
}

Normalizer strip_normalizer(StripSides sides) {
  return [sides](const TrackedText& text) {
    const size_t begin = sides.left ? utf8::leading_space(text.bytes()) : 0;
    const size_t end = text.size() - (sides.right ? utf8::trailing_space(text.bytes().substr(begin)) : 0);
    return text.slice({begin, end});
  };
}

Normalizer lowercase_normalizer() {
  return [](const TrackedText& text) {
    constexpr int32_t kDottedCapitalI = 0x130;  // the one letter whose lower case is two characters
    TrackedText result = text.empty_like();
    for (size_t at = 0; at < text.size();) {
      const ByteRange origin = text.origin(at);
      const auto code = static_cast<int32_t>(utf8::next(text.bytes(), at));
      result.append(code == kDottedCapitalI ? "i\u0307" : utf8::encode(utf8proc_tolower(code)), origin);
    }
    return result;
  };
}

}  // namespace temper
