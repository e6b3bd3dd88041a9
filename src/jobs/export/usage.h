#pragma once

#include <cstdint>
#include <string>

#include "formats/gguf/gguf.h"
#include "infer/text/sampling_settings.h"
#include "models/language/files/model_source.h"
#include "text/chat/codec.h"

namespace temper {

// What other programs must be told to use an export as Temper uses its tune.
struct Usage {
  // `given` are the flags. The codec is that of `source`, and must outlive the Usage.
  Usage(const ModelSource& source, const TextCodec& codec, const SamplingSettings& given);

  // The model's template, after a few lines that add what the codec adds: the default system message, the
  // choice of thinking, chat_template_kwargs, tools and their texts where it has no place for them, and
  // reasoning under any key.
  std::string exported(const TemplateSource& chat_template) const;

  // The templates and the sampling settings.
  void add_to(GgufMetadata& metadata) const;

  const TextCodec& codec;
  SamplingOptions sampling;
  bool spells_tools = false;          // the tune was trained on tools that were written into its messages
  bool is_tune = false;               // of a run, and with a usable template
  bool has_learnt_reasoning = false;  // or may have
  int64_t longest_row = 0;            // tokens; 0 if it is not known
};

// A Modelfile has no escapes, so it cannot name a file whose path has a double quote or a control character.
bool fits_in_modelfile(std::string_view value);

// Ollama's Modelfile for a GGUF file and perhaps a GGUF adapter, both relative to it, with the system
// message, the sampling settings, the stop tokens and the chat template in Go's language. Whatever the
// Modelfile cannot express is logged.
std::string modelfile(const Usage& usage, const Path& model, const Path& adapter = {});

}  // namespace temper
