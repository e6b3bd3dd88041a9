#pragma once

#include "base/files.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// A folder's vocab.json and merges.txt, with the steps that Transformers 5's CLIPTokenizer gives them.
Tokenizer read_clip_tokenizer(const Path& folder);

}  // namespace temper
