#pragma once

namespace temper {

// The base of a class that releases something when it ends, or that others point into.
struct NonCopyable {
  NonCopyable() = default;
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;
};

}  // namespace temper
