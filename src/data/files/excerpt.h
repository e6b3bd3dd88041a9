#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace temper {

// The first few different items of a list that may be long.
class Excerpt {
 public:
  explicit Excerpt(size_t limit) : limit_(limit) {}

  void add(std::string item) {
    if (items_.size() <= limit_ && std::ranges::find(items_, item) == items_.end())
      items_.push_back(std::move(item));
  }
  bool empty() const { return items_.empty(); }

  std::string text() const {
    std::string text;
    for (size_t i = 0; i < items_.size(); ++i)
      text += (i == 0 ? "" : ", ") + (i < limit_ ? items_[i] : "...");
    return text;
  }

 private:
  size_t limit_;
  std::vector<std::string> items_;
};

}  // namespace temper
