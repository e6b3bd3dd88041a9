#pragma once

#include <string_view>

#include "text/tokenizer/normalizer.h"

namespace temper {

// SentencePiece's compiled rules, applied as `tokenizers` applies them. `table` is a 32-bit count of bytes,
// that many of a double-array trie, and then the replacements, each ended by a zero. A damaged table is an
// Error, here or when a text reaches the damage.
Normalizer precompiled_normalizer(std::string_view table);

}  // namespace temper
