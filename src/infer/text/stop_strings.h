#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace temper {

// Passes a text on, up to its first stop string. What may become one is held back.
class StopStrings {
 public:
  // They must outlive this, and none is empty.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  // What can be shown now. If the stop strings and the chunks are valid UTF-8, so is that.
  std::string push(std::string_view chunk);
  bool found() const { return found_; }
  // What was held back.
  std::string finish() { return std::exchange(held_, {}); }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool found_ = false;
};

}  // namespace temper
