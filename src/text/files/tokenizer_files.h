#pragma once

#include <array>

#include "base/files.h"
#include "text/chat/codec.h"
#include "text/files/file_names.h"

namespace temper {

inline constexpr std::array kTokenizerFiles{
    kTokenizerFile,      kTokenizerSettingsFile, kSpecialTokensFile, kAddedTokensFile,
    kTokenizerModelFile, kTemplateFile,          kToolTemplateFile,  kTekkenFile};

// For a codec that came from a GGUF file or a tokenizer.model: writes tokenizer.json, tokenizer_config.json,
// the chat templates and a generation_config.json with the stop tokens into `folder`, which must exist. They
// are read back and compared, with a warning for any text that they tokenise otherwise.
void write_tokenizer_files(const TextCodec& codec, const Path& folder);

// Copies those of kTokenizerFiles that `from` has, but no tekken.json that is not read: with one, other
// programs would pass over the chat template.
void copy_tokenizer_files(const Path& from, const Path& to);

// Whether write_tokenizer_files() or copy_tokenizer_files() may have written an entry of this name.
bool is_tokenizer_entry(const std::string& name);

// Makes `chat` and `tools` the folder's templates, in every file where a reader looks for them.
void replace_chat_templates(const Path& folder, const std::optional<TemplateSource>& chat,
                            const std::optional<TemplateSource>& tools);

}  // namespace temper
