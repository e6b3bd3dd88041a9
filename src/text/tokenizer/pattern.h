#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tracked_text.h"

struct pcre2_real_code_8;

namespace temper {

// A string or a regular expression to look for in valid UTF-8. Cheap to copy and safe to share between
// threads.
class Pattern {
 public:
  static Pattern literal(std::string text);
  // `source` is in Oniguruma's syntax, as in tokenizer.json. What PCRE2 would read differently is refused.
  static Pattern regex(std::string_view source);
  // `source` is in PCRE2's own syntax, which is also Python's.
  static Pattern perl_regex(std::string_view source);

  // Left to right and not overlapping. A regular expression's matches may be empty.
  std::vector<ByteRange> find_all(std::string_view text) const;

 private:
  std::string literal_;
  std::shared_ptr<const pcre2_real_code_8> compiled_;
};

}  // namespace temper
