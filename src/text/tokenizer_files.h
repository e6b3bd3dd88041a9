#pragma once

#include "base/files.h"
#include "text/codec.h"

namespace temper {

// For a codec that came from a GGUF file or a tokenizer.model: writes tokenizer.json, tokenizer_config.json,
// the chat templates and a generation_config.json with the stop tokens into `folder`, which must exist. They
// are read back and compared, with a warning for any text that they tokenise otherwise.
void write_tokenizer_files(const TextCodec& codec, const Path& folder);

}  // namespace temper
