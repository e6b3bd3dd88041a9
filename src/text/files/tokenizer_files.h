#pragma once

#include <array>

#include "base/files.h"
#include "text/chat/codec.h"

namespace temper {

constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
inline constexpr std::array kTokenizerFiles{
    "tokenizer.json",  kTokenizerSettingsFile, "special_tokens_map.json", "added_tokens.json",
    "tokenizer.model", kTemplateFile,          kToolTemplateFile};

// For a codec that came from a GGUF file or a tokenizer.model: writes tokenizer.json, tokenizer_config.json,
// the chat templates and a generation_config.json with the stop tokens into `folder`, which must exist. They
// are read back and compared, with a warning for any text that they tokenise otherwise.
void write_tokenizer_files(const TextCodec& codec, const Path& folder);

// Those that `from` has of a tokenizer's and its templates' files.
void copy_tokenizer_files(const Path& from, const Path& to);

// Whether one of those two may have written an entry of this name.
bool is_tokenizer_entry(const std::string& name);

// Makes these the templates of a folder of such files, wherever a reader looks, unless they are already.
void replace_chat_templates(const Path& folder, const std::optional<TemplateSource>& chat,
                            const std::optional<TemplateSource>& tools);

}  // namespace temper
