#pragma once

#include <cstdint>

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
  // choice of thinking, and tools where it has no place for them.
  std::string exported(const TemplateSource& chat_template) const;

  // The templates and the sampling settings.
  void add_to(GgufMetadata& metadata) const;

  const TextCodec& codec;
  SamplingOptions sampling;
  bool spells_tools = false;  // the tune was trained on tools that were written into its messages
  int64_t longest_row = 0;    // tokens; 0 if it is not known
};

}  // namespace temper
