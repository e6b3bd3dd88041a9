#pragma once

#include <string>
#include <string_view>

namespace temper {

// Empty if `text` is not base64.
std::string from_base64(std::string_view text);

}  // namespace temper
