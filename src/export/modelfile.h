#pragma once

#include <optional>
#include <string>

#include "text/codec.h"

namespace temper {

// The prompt that the chat template gives a conversation of one message, if it takes one.
std::optional<std::vector<int32_t>> sample_chat_prompt(const TextCodec& codec);

// A Modelfile has no escapes, so it cannot name a file whose path has a double quote or a control character.
bool fits_in_modelfile(std::string_view value);

// Ollama's Modelfile for a GGUF file and perhaps a GGUF adapter, both relative to it, with the stop tokens
// and the chat template in Go's language. What that cannot do gets a line.
std::string modelfile(const TextCodec& codec, const Path& model, const Path& adapter = {});

}  // namespace temper
