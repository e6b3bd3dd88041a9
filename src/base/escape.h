#pragma once

#include <string>
#include <string_view>

namespace temper {

// Text that a terminal shows and does not obey. Control characters other than newline and tab, and those that
// reorder a line, become \u001b and the like; a byte that is no part of a UTF-8 character becomes \xff. So do
// the code points in `also`.
std::string escape_controls(std::string_view text, std::u32string_view also = {});

}  // namespace temper
