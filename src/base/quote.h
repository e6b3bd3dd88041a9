#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper {

// Someone's text as a short JSON string, to show in a one-line message.
std::string quote(std::string_view text);

// "a, b or c"
std::string either(const std::vector<std::string>& choices);

}  // namespace temper
