#pragma once

#include "base/files.h"
#include "base/json_fwd.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// Reads a tokenizer.json. A part that is not supported is refused by name; docs/tokens.md lists those that
// are.
Tokenizer read_tokenizer_json(const Path& file);

// An added token's content and flags, as tokenizer.json and tokenizer_config.json both write them.
AddedToken parse_added_token(const SortedJson& entry);

// An object of tokens and their ids, as tokenizer.json and vocab.json both write it.
Bpe::Vocabulary parse_vocabulary(const SortedJson& object);
// "left right", or the header of a merges.txt.
void add_merge_line(const std::string& line, Bpe& model);

}  // namespace temper
