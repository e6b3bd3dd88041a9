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

// A folder's vocab.json and merges.txt, with the steps that Transformers 5's CLIPTokenizer gives them.
Tokenizer read_clip_tokenizer(const Path& folder);

}  // namespace temper
