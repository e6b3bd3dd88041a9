#pragma once

#include <span>
#include <string>

#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// How an export's tokenizer departs from that of the training. The losses are over the same ids, so they
// would not show a difference.
struct SplitCheck {
  bool chat_differs = false;  // a short chat in the model's template
  int64_t rows = 0;
  int64_t rows_differing = 0;

  // A phrase, or empty if nothing differs.
  std::string complaint() const;
  // Whether ordinary text differs, and not only a rare spelling.
  bool is_common() const { return chat_differs || 10 * rows_differing > rows; }
};

SplitCheck compare_splits(const TextCodec& trained, const Tokenizer& exported, std::span<const Example> rows);

}  // namespace temper
