#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/files/text_config.h"

namespace temper {

// The parts of a document that are text, whatever special tokens they spell. That is all of it, except where
// the tokens plainly give it its structure: markup that starts with one, as chats and fill-in-the-middle
// rows do, and BOS and EOS around or between documents.
std::vector<ByteRange> plain_parts_of(std::string_view text, const TextConfig& config,
                                      const Tokenizer& tokenizer);

// Whether a plain part of `text` spells a special token, which therefore stays characters.
bool spells_special_token(std::string_view text, std::span<const ByteRange> plain,
                          const Tokenizer& tokenizer);

}  // namespace temper
