#pragma once

#include <string_view>

#include "base/files.h"
#include "base/json_fwd.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// Reads a tokenizer.json. A part that is not supported is refused by name; docs/tokens.md lists those that
// are.
Tokenizer read_tokenizer_json(const Path& file);

// An added token's content and flags, as tokenizer.json and tokenizer_config.json both write them.
AddedToken parse_added_token(const SortedJson& entry);

// A folder's vocab.json and merges.txt, with the steps that Transformers 5's CLIPTokenizer gives them.
Tokenizer read_clip_tokenizer(const Path& folder);

// Mistral's tekken.json, as mistral-common reads it: the special tokens, and then tiktoken's ranks.
Tokenizer read_tekken(const Path& file);
Tokenizer parse_tekken(const SortedJson& root);
int read_tekken_version(const Path& file);  // of its chat format: 7 for "v7"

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
