#pragma once

#include <string_view>
#include <vector>

// Helpers for the text that chat templates write. A tag is <...> or [...], whether or not it is a token.
namespace temper {

// Whether `c`, beside a marker, shows that the text speaks of the marker and does not use it.
inline bool sets_off_a_mention(char c) { return c == ' ' || c == '`' || c == '"' || c == '\''; }

std::vector<std::string_view> tags_in(std::string_view text);

// How many bytes `a` and `b` share at their start.
size_t shared_length(std::string_view a, std::string_view b);

// shared_length(), less any part of a tag or a character of `a`.
size_t shared_markup(std::string_view a, std::string_view b);

}  // namespace temper
