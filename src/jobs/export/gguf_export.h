#pragma once

#include "formats/gguf/gguf.h"
#include "jobs/export/merged_model.h"
#include "quant/type_choices.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

// The context for a file to state: `wanted`, or else as much as llama.cpp computes rightly. llama.cpp's
// server and Ollama take no longer texts. A line says if it is not the model's.
int64_t stated_gguf_context(const DecoderConfig& config, std::optional<int64_t> wanted,
                            std::optional<int64_t> longest_row);

// All keys but the file's type, of a model for which gguf_obstacle() finds nothing. Each way in which
// llama.cpp will tokenise otherwise gets a warning.
GgufMetadata gguf_metadata(const std::string& name, const DecoderConfig& config, const TextCodec& codec,
                           int64_t context);

// The tokenizer that llama.cpp builds from gguf_metadata()'s keys.
Tokenizer tokenizer_in_llama_cpp(GgufMetadata metadata);

void write_gguf_model(const Path& file, GgufMetadata metadata, MergedModel& model, const ExportType& type,
                      const ExportProgress& progress);

// An adapter without whole modules, as llama.cpp's --lora and Ollama's ADAPTER take it. `type` is a
// floating-point one.
void write_gguf_adapter(const Path& file, const Adapter& adapter, const DecoderConfig& config, DType type);
Adapter read_gguf_adapter(const Path& file, const DecoderConfig& config);

}  // namespace temper
