#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper {

// A user's text, cut to `max_bytes` and "..." if it is longer. Broken UTF-8 becomes U+FFFD.
std::string shorten(std::string_view text, size_t max_bytes = 60);

// shorten(), as a JSON string: the way to show a user's text in a one-line message.
std::string quote(std::string_view text, size_t max_bytes = 60);

// "a, b or c"
std::string either(const std::vector<std::string>& choices);

// Makes text safe to print on a terminal. Control characters other than newline and tab, bidirectional
// controls and the code points in `also` become \u001b and the like. A byte of broken UTF-8 becomes \xff.
std::string escape_controls(std::string_view text, std::u32string_view also = {});

}  // namespace temper
