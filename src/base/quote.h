#pragma once

#include <string>
#include <string_view>

namespace temper {

// Someone's text as a short JSON string, to show in a one-line message.
std::string quote(std::string_view text);

}  // namespace temper
