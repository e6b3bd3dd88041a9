#pragma once

#include <ctime>

namespace temper::jinja {

// The time that strftime_now writes: $SOURCE_DATE_EPOCH, or else the clock at the first call. The time is
// frozen because masks come from comparing renderings, and a dataset must not change at midnight.
std::time_t template_time();

}  // namespace temper::jinja
