#pragma once

#include <functional>
#include <string>
#include <string_view>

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

// SentencePiece's compiled rules, applied as `tokenizers` applies them. `table` is a 32-bit count of bytes,
// that many of a double-array trie, and then the replacements, each ended by a zero. A damaged table is an
// Error, here or when a text reaches the damage.
Normalizer precompiled_normalizer(std::string_view table);

}  // namespace temper
