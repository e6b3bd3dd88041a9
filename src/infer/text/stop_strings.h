#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace temper {

// Passes a text on, up to its first stop string. What may become one is held back.
class StopStrings {
 public:
  // The stop strings must outlive this object, and none is empty.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  // Returns the text that can be shown now, which is valid UTF-8 if the stop strings and the chunks are.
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
