#pragma once

#include <string_view>

#include "base/json.h"

namespace temper {

// The variables, with their values, that turn thinking on or off in the chat template with this source. The
// object is empty if the template has no such switch.
Json thinking_variables(std::string_view source, bool on);

}  // namespace temper
