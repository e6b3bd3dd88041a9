#pragma once

#include <string>

#include "jobs/export/usage.h"

namespace temper {

// A Modelfile has no escapes, so it cannot name a file whose path has a double quote or a control character.
bool fits_in_modelfile(std::string_view value);

// Ollama's Modelfile for a GGUF file and perhaps a GGUF adapter, both relative to it, with the system
// message, the sampling settings, the stop tokens and the chat template in Go's language. Whatever the
// Modelfile cannot express is logged.
std::string modelfile(const Usage& usage, const Path& model, const Path& adapter = {});

}  // namespace temper
