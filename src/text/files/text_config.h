#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/files.h"
#include "text/chat/text_options.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// What the files beside the tokenizer say about text.
struct TextConfig {
  std::map<std::string, std::string> named_tokens;  // "bos_token" and so on, as chat templates see them
  std::optional<int32_t> bos, eos;
  std::set<int32_t> stops;
  std::optional<TemplateSource> chat_template;
  std::optional<TemplateSource> tool_template;  // used instead for conversations with tools
  Path tokenizer_source;                        // the folder or GGUF file: the model's, or its adapter's
};

struct ModelText {
  Tokenizer tokenizer;
  TextConfig config;
};

// The folder's tokenizer.json, or else CLIP's vocab.json and merges.txt, or else its tokenizer.model, or
// else its tekken.json. In Meta's layout, tokenizer.model may lie one folder up.
Tokenizer read_tokenizer(const Path& folder);

// Whether read_tokenizer would find one in the folder itself.
bool has_tokenizer(const Path& folder);
bool uses_tekken(const Path& folder);

// As in Transformers, tokens that these files name are added to `tokenizer` or become special there.
TextConfig read_text_config(const Path& folder, Tokenizer& tokenizer);

// For a folder without a tokenizer: throws if its settings list a token that `tokenizer` lacks.
void check_no_new_tokens(const Path& folder, const Tokenizer& tokenizer);

// Replaces the templates of `config` with the folder's, if it has any. The folder needs no tokenizer.
void read_chat_templates(const Path& folder, TextConfig& config);

}  // namespace temper
