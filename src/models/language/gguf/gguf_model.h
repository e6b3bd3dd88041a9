#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/json_fwd.h"
#include "formats/gguf/gguf.h"
#include "models/language/decoder_config.h"
#include "models/language/model_spec.h"

// A GGUF file as a model. docs/gguf.md says what is read.
namespace temper {

// The context length alone, of a model of any architecture.
std::optional<int64_t> gguf_stated_context(const Path& file);

// A hash of the configuration, and of each tensor's name, type and first bytes: another quantisation has
// another.
std::string gguf_fingerprint(const Path& file);

// Gives the tensors under Hugging Face's names and in its conventions, but for the order of value heads,
// with matrices still quantised.
ModelSpec gguf_spec(const DecoderConfig& config, const Path& file);

// A module, or all of them, as a GGUF file has them: experts' gate_up_proj is usually in halves.
std::vector<Module> gguf_parts_of(const DecoderConfig& config, const Module& module);
std::vector<Module> gguf_modules(const DecoderConfig& config);

// Moves rows, or a vector's values, between Hugging Face's order and GGUF's: see GgufLayout. Rows are whole
// blocks, so quantised ones move as they are. With a head size of 0, none moves.
enum class RowOrderOf { kGguf, kHuggingFace };
HostTensor reordered(const HostTensor& tensor, int64_t head_size, RowOrderOf wanted);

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
GgufConfig read_gguf_config(const Path& file);

}  // namespace temper
