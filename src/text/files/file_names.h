#pragma once

// The files of a model's folder that say how text becomes tokens, by Transformers' names.
namespace temper {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr const char* kTokenizerModelFile = "tokenizer.model";  // read only without a tokenizer.json
constexpr const char* kAddedTokensFile = "added_tokens.json";   // likewise
constexpr const char* kTekkenFile = "tekken.json";              // read only without either
constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";
constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
constexpr const char* kProcessorTemplateFile = "chat_template.json";
constexpr const char* kGenerationFile = "generation_config.json";

}  // namespace temper
