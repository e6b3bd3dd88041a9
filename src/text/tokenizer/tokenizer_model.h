#pragma once

#include <string_view>

#include "base/files.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// What tokenizer_config.json may say about a tokenizer.model. The defaults are those of Meta's code.
struct TokenizerModelOptions {
  bool add_bos = true;
  // Where a sentencepiece model that adds a space in front of a text does so: kAlways is also after each
  // special token.
  PrependScheme space = PrependScheme::kAlways;
};

// A tokenizer.model is one of two formats, told apart by content: a sentencepiece model of the BPE kind, or
// tiktoken's ranks, which get Llama 3's pattern and special tokens. What is not supported is refused by name.
Tokenizer read_tokenizer_model(const Path& file, const TokenizerModelOptions& options = {});
Tokenizer parse_tokenizer_model(std::string_view bytes, const TokenizerModelOptions& options = {});

}  // namespace temper
