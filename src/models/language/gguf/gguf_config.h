#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "formats/gguf/gguf.h"
#include "models/language/decoder_config.h"

namespace temper {

// What a GGUF file's metadata says about its decoder, together with what llama.cpp fixes for its
// architecture.
struct GgufConfig {
  Json json;  // as Transformers' config.json would say it
  DecoderConfig decoder;
  std::vector<std::string> tensors;  // those that went into it: RoPE's divisors
  std::string fingerprinted;         // `json` as text, but without a window that llama.cpp does not apply
  std::string remark;                // for the user; may be empty
};

// An Error unless the file holds a whole model of a known architecture. Errors here do not name the file.
const Family& gguf_family(const GgufMetadata& metadata);

// `source` names the file in messages.
GgufConfig read_gguf_config(const GgufFile& file, const std::string& source);

}  // namespace temper
