#include "text/jinja/text.h"

#include <utf8proc.h>

#include <array>
#include <cstring>

namespace temper::jinja {
namespace {

bool category_within(int32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= first && category <= last;
}

bool matches_at(Arena& arena, std::string_view text, size_t at, std::string_view part) {
  const size_t same = std::mismatch(part.begin(), part.end(), text.begin() + at).first - part.begin();
  arena.scan(same);
  return same == part.size();
}

// Unicode's Case_Ignorable: marks, modifiers, and punctuation that may stand inside a word.
bool is_case_ignorable(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
         category == UTF8PROC_CATEGORY_SK ||
         std::u32string_view(U"'.:\u00b7\u0387\u2018\u2019\u2024\u2027").find(code) != kNotFound;
}

// Whether the character at [begin, end) follows a letter and precedes none.
bool ends_word(std::string_view text, size_t begin, size_t end) {
  while (begin > 0 && is_case_ignorable(char_before(text, begin).code))
    begin -= char_before(text, begin).size;
  while (end < text.size() && is_case_ignorable(char_at(text, end).code)) end += char_at(text, end).size;
  return begin > 0 && is_cased(char_before(text, begin).code) &&
         (end == text.size() || !is_cased(char_at(text, end).code));
}

std::string lower_char(std::string_view text, size_t at, Char c) {
  if (c.code == U'Σ' && ends_word(text, at, at + c.size)) return "ς";
  return c.code == U'İ' ? "i\u0307" : encode(utf8proc_tolower(c.code));
}

// utf8proc maps one character to one. Those that become several (ß to SS) also do so when folded.
std::string upper_char(int32_t code, bool title) {
  std::array<int32_t, 4> folded{};
  const auto count = utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  const bool has_title_form = utf8proc_category(utf8proc_totitle(code)) == UTF8PROC_CATEGORY_LT;
  if (count < 2 || utf8proc_category(code) == UTF8PROC_CATEGORY_LU || (title && has_title_form)) {
    return encode(title ? utf8proc_totitle(code) : utf8proc_toupper(code));
  }
  std::string result;
  for (int i = 0; i < count; ++i) {
    result += encode(title && i > 0 && is_cased(folded[0]) ? folded[i] : utf8proc_toupper(folded[i]));
  }
  return result;
}

// `previous` is negative at the start of the text.
bool wants_capital(Case wanted, int32_t previous) {
  if (wanted == Case::kLower || wanted == Case::kUpper) return wanted == Case::kUpper;
  if (previous < 0 || wanted == Case::kCapitalize) return previous < 0;
  if (wanted == Case::kTitle) return !is_cased(previous);
  return is_space(previous) || std::u32string_view(U"-({[<").find(previous) != kNotFound;
}

}  // namespace

Writer& Writer::add(const Str& more) {
  if (str_.empty() && more.size() <= kMaxStringBytes) {
    str_ = more;
  } else {
    copy(more);
  }
  return *this;
}

Writer& Writer::add(std::string_view more, bool from_data) {
  copy({.text = more, .from_data = from_data});
  return *this;
}

Writer& Writer::repeat(const Str& more, int64_t count) {
  for (int64_t i = 0; i < count && !more.empty(); ++i) copy(more);
  return *this;
}

void Writer::copy(const Str& more) {
  if (more.empty()) return;
  const size_t size = str_.size() + more.size();
  if (size > kMaxStringBytes) fail("a string is longer than {} MiB", kMaxStringBytes / kMiB);
  TextBuffer* buffer = str_.buffer;
  if (!buffer || str_.text.data() + str_.size() != buffer->bytes + buffer->used ||
      buffer->used + more.size() > buffer->capacity) {
    const size_t capacity = std::min(2 * size + 32, kMaxStringBytes);
    char* bytes = arena_.allocate<char>(2 * capacity);
    buffer = arena_.make(TextBuffer{bytes, bytes + capacity, 0, capacity});
    copy(std::exchange(str_, {.text = {bytes, bytes}, .buffer = buffer}));
  }
  std::memcpy(buffer->bytes + buffer->used, more.text.data(), more.size());
  if (more.buffer) {
    std::memcpy(buffer->marks + buffer->used, more.marks(), more.size());
  } else {
    std::memset(buffer->marks + buffer->used, more.from_data ? 1 : 0, more.size());
  }
  buffer->used += more.size();
  str_.text = {buffer->bytes + buffer->used - size, size};
}

Char char_at(std::string_view text, size_t at) {
  size_t size = 1;
  while (at + size < text.size() && utf8::is_continuation(text[at + size])) ++size;
  const auto [code, bytes] = utf8::first_character(text.substr(at, size));
  return {bytes == size ? static_cast<int32_t>(code) : 0xfffd, size};
}

Char char_before(std::string_view text, size_t end) {
  size_t at = end - 1;
  while (at > 0 && utf8::is_continuation(text[at])) --at;
  return char_at(text.substr(0, end), at);
}

size_t count_chars(std::string_view text) {
  return text.empty() ? 0 : text.size() - std::count_if(text.begin() + 1, text.end(), utf8::is_continuation);
}

size_t offset_of_char(std::string_view text, size_t index) {
  for (size_t at = 0; at < text.size(); ++at) {
    if ((at == 0 || !utf8::is_continuation(text[at])) && index-- == 0) return at;
  }
  return text.size();
}

bool is_space(int32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  return code == 0x85 || category_within(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_line_break(int32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool is_printable(int32_t code) {
  return code == ' ' || category_within(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}
bool is_letter(int32_t code) { return category_within(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_decimal(int32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }
bool is_digit(int32_t code) {
  // Python counts some of the other numbers, such as ² but not ½, by a property that utf8proc lacks.
  if (utf8proc_category(code) == UTF8PROC_CATEGORY_NO)
    fail("'isdigit' of '{}' is not supported", encode(code));
  return is_decimal(code);
}
bool is_lower(int32_t code) {
  return utf8proc_category(code) == UTF8PROC_CATEGORY_LL || code == U'ª' || code == U'º' ||
         (utf8proc_tolower(code) == code && utf8proc_toupper(code) != code);
}
bool is_upper(int32_t code) {
  return is_cased(code) && !is_lower(code) && utf8proc_category(code) != UTF8PROC_CATEGORY_LT;
}
bool is_cased(int32_t code) {
  return category_within(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT) || is_lower(code) ||
         utf8proc_tolower(code) != code;
}

size_t find_first(Arena& arena, std::string_view text, std::string_view part, size_t from) {
  if (part.empty()) return from;
  size_t at = text.find(part[0], from);
  while (at != kNotFound && at + part.size() <= text.size() && !matches_at(arena, text, at, part)) {
    at = text.find(part[0], at + 1);
  }
  arena.scan(std::min(at, text.size()) - from);
  return at != kNotFound && at + part.size() <= text.size() ? at : kNotFound;
}

size_t find_last(Arena& arena, std::string_view text, std::string_view part) {
  for (size_t end = text.size(); end >= part.size(); --end) {
    if (matches_at(arena, text, end - part.size(), part)) return end - part.size();
  }
  return kNotFound;
}

Str strip(Arena& arena, Str text, const Str* chars, Sides sides) {
  const auto strips = [&](size_t at, Char c) {
    arena.scan(c.size);
    return chars ? find_first(arena, chars->text, text.text.substr(at, c.size)) != kNotFound
                 : is_space(c.code);
  };
  while (sides != Sides::kRight && !text.empty()) {
    const Char c = char_at(text.text, 0);
    if (!strips(0, c)) break;
    text.text.remove_prefix(c.size);
  }
  while (sides != Sides::kLeft && !text.empty()) {
    const Char c = char_before(text.text, text.size());
    if (!strips(text.size() - c.size, c)) break;
    text.text.remove_suffix(c.size);
  }
  return text;
}

Str replace(Arena& arena, const Str& text, const Str& old, const Str& with, int64_t limit) {
  Writer out(arena);
  size_t done = 0;
  for (size_t from = 0; limit != 0; limit -= limit > 0 ? 1 : 0) {
    const size_t at = find_first(arena, text.text, old.text, from);
    if (at == kNotFound) break;
    arena.step();
    out.add(text.sub(done, at - done)).add(with);
    done = at + old.size();
    if (done == text.size()) break;
    from = old.empty() ? done + char_at(text.text, done).size : done;
  }
  return out.add(text.sub(done)).str();
}

Str change_case(Arena& arena, const Str& text, Case wanted) {
  arena.step(text.size());
  Writer out(arena);
  int32_t previous = -1;
  for (size_t at = 0; at < text.size();) {
    const Char c = char_at(text.text, at);
    const bool title = wanted == Case::kCapitalize || wanted == Case::kTitle;
    out.add(wants_capital(wanted, previous) ? upper_char(c.code, title) : lower_char(text.text, at, c),
            text.is_data(at));
    previous = c.code;
    at += c.size;
  }
  return out.str(text.markup && wanted != Case::kWords);
}

Str escape_html(Arena& arena, const Str& text) {
  if (text.markup) return text;
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::array<std::string_view, 5> kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  arena.step(text.size());
  Writer out(arena);
  size_t done = 0;
  for (size_t at = 0; (at = text.text.find_first_of(kSpecial, done)) != kNotFound; done = at + 1) {
    out.add(text.sub(done, at - done)).add(kEntities[kSpecial.find(text.text[at])], text.is_data(at));
  }
  return out.add(text.sub(done)).str(true);
}

}  // namespace temper::jinja
