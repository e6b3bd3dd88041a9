#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// JSON as people, Python and models write it: also with single quotes, True, False, None and NaN, tuples,
// numpy's arrays, // comments and a comma after the last item.
namespace temper {

// The same value as JSON, if the text is in that notation.
std::string strict_json(std::string_view loose);

// Finds where a value ends by its brackets and quotes alone, in text that comes in parts.
class ValueScanner {
 public:
  // `in_call`: the value is an argument of a call in Python, where parentheses count too.
  explicit ValueScanner(bool in_call = false) : in_call_(in_call) {}

  // How many of `bytes` belong to the value.
  size_t scan(std::string_view bytes);
  bool done() const { return done_; }

 private:
  bool in_call_;
  int64_t depth_ = 0;
  char closer_ = '\0';  // of the string or comment that is open
  char previous_ = '\0';
  bool done_ = false;
};

}  // namespace temper
