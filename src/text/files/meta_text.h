#pragma once

#include "text/files/text_config.h"

// What a folder of Meta's layout leaves unsaid about text, since it is fixed in Meta's code.
namespace temper {

// Llama 3's chat format if the tokenizer has its tokens, else Llama 2's.
TemplateSource meta_chat_template(const Tokenizer& tokenizer);

// Fills in the BOS, EOS and stop tokens of a tokenizer.model where no other file names them.
void add_default_tokens(const Tokenizer& tokenizer, TextConfig& config);

}  // namespace temper
