#pragma once

#include <string>
#include <string_view>

namespace temper {

// Makes text safe to print on a terminal. Control characters other than newline and tab, bidirectional
// controls and the code points in `also` become \u001b and the like. A byte of broken UTF-8 becomes \xff.
std::string escape_controls(std::string_view text, std::u32string_view also = {});

}  // namespace temper
