#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tracked_text.h"

namespace temper {

// What a chat template wrote.
struct Rendering {
  std::string text;
  std::vector<ByteRange> plain;  // what came from the messages and tools, in order

  size_t data_end() const { return plain.empty() ? 0 : plain.back().end; }
  // The template's own text after all that is plain.
  std::string_view tail() const { return std::string_view(text).substr(data_end()); }
  // The template's own text from `at` up to what is plain next.
  std::string_view markup_at(size_t at) const;
  // The template's own text after the last `plain_text`. Empty if `plain_text` does not occur.
  std::string_view markup_after(std::string_view plain_text) const;

  Rendering part(size_t begin, size_t end = std::string::npos) const;
  void append(const Rendering& more);
  void append_plain(std::string_view more);
};

}  // namespace temper
