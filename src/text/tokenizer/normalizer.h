#pragma once

#include <functional>
#include <string>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/tracked_text.h"

// The steps that rewrite text before it is split into words.
namespace temper {

using Normalizer = std::function<TrackedText(const TrackedText&)>;

struct UnicodeForm {
  bool compatibility = false;  // the K of NFKC
  bool compose = false;        // its C
};

struct StripSides {
  bool left = false;
  bool right = false;
};

Normalizer unicode_normalizer(UnicodeForm form);
Normalizer prepend_normalizer(std::string prefix);
Normalizer replace_normalizer(Pattern pattern, std::string content);
Normalizer strip_normalizer(StripSides sides);
Normalizer lowercase_normalizer();

}  // namespace temper
