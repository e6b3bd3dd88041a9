#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tracked_text.h"

// What a chat template wrote, and helpers to read its markup.
namespace temper {

struct Rendering {
  std::string text;
  std::vector<ByteRange> plain;  // what came from the messages and tools, in order

  size_t data_end() const { return plain.empty() ? 0 : plain.back().end; }
  // The template's own text after all that is plain.
  std::string_view tail() const { return std::string_view(text).substr(data_end()); }
  // The template's own text from `at` up to what is plain next.
  std::string_view markup_at(size_t at) const;
  // The template's own text after the last `plain_text`. Empty if `plain_text` does not occur.
  std::string_view markup_after(std::string_view plain_text) const;

  Rendering part(size_t begin, size_t end = std::string::npos) const;
  void append(const Rendering& more);
  void append_plain(std::string_view more);
};

// Whether `c`, beside a marker, shows that the text speaks of the marker and does not use it.
inline bool sets_off_a_mention(char c) { return c == ' ' || c == '`' || c == '"' || c == '\''; }

// A tag is <...> or [...], whether or not it is a token.
std::vector<std::string_view> tags_in(std::string_view text);

constexpr std::string_view kBlanks = " \t\r\n";
std::string without_blanks(std::string text);

// The first of `tags` in a text that more may follow. Without a `tag`, `at` is where the text ends in what
// may become one, or else its size. No tag is empty.
struct TagMatch {
  size_t at;
  std::optional<size_t> tag;
};
TagMatch find_tag(std::string_view text, std::span<const std::string> tags);

// How many bytes `a` and `b` share at their start.
size_t shared_length(std::string_view a, std::string_view b);

// shared_length(), less any part of a tag or a character of `a`.
size_t shared_markup(std::string_view a, std::string_view b);

}  // namespace temper
