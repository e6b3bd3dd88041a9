#pragma once

#include <string>
#include <vector>

#include "formats/gguf/gguf.h"
#include "text/chat/codec.h"
#include "text/files/text_config.h"

// A tokenizer, its special tokens and its chat templates as GGUF's tokenizer.* keys, in both directions.
namespace temper {

constexpr const char* kGgufTemplateKey = "tokenizer.chat_template";
// llama.cpp ignores kPrependSchemeKey and kComposesKey.
constexpr const char* kPrependSchemeKey = "tokenizer.ggml.metaspace.prepend_scheme";
constexpr const char* kComposesKey = "tokenizer.ggml.normalizer.nfc";

// `file` names the metadata in messages.
ModelText text_from_gguf(const GgufMetadata& metadata, const std::string& file);

// Set general.name first: llama.cpp takes "phi3" there to mean that tokens swallow the space after them, so
// the name is made to agree with the tokenizer. A tokenizer that GGUF cannot describe is an Error. Returns a
// sentence for each way in which llama.cpp will depart from the codec.
// `vocabulary` is the embeddings' rows; ids without a token get unused ones. llama.cpp puts BOS, and
// sentencepiece's space, before chats and plain text alike: where the two differ, chats are got right.
std::vector<std::string> add_text_to_gguf(const TextCodec& codec, int64_t vocabulary, GgufMetadata& metadata);

// Where llama.cpp finds "phi3" or "phi-3" in general.name, in any case; npos if it does not.
size_t find_phi3(std::string_view name);

// Gemma 4's tokenizer is in sentencepiece's style, and lists its merges.
constexpr const char* kGemma4Tokenizer = "gemma4";
// Special tokens that its files do not mark as such, so that llama.cpp's parsers see them in answers.
bool is_shown_gemma4_token(std::string_view token);

// Whether llama.cpp stops at a token of this spelling, whatever the file says. Harmony's <|end|> is an
// exception.
bool always_stops(std::string_view token);

}  // namespace temper
