#pragma once

#include <functional>
#include <string_view>

namespace temper {

// From now on, a line of the log or of progress is shown only if `shows` says so. It is called by one thread
// at a time, and must not log. Null shows everything.
void filter_log(std::function<bool(std::string_view line)> shows);

}  // namespace temper
