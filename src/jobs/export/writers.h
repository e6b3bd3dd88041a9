#pragma once

#include <string>

#include "formats/gguf/gguf.h"
#include "jobs/export/merged_model.h"
#include "jobs/export/usage.h"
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
// Of a file that was written from `like`.
Adapter read_gguf_adapter(const Path& file, const Adapter& like, DecoderConfig config);

// The rest write a merged model as a folder in Hugging Face's layout.

// `type` is a floating-point one, or kNF4 for the projections, with bf16 for the rest.
void write_model_weights(const Path& folder, MergedModel& model, DType type, int64_t shard_bytes,
                         const ExportProgress& progress);

// Its config.json.
Json model_settings(const ModelSource& source, const DecoderConfig& config, const TextCodec& codec,
                    DType type);

// Writes all but the weights: `settings` as config.json, generation_config.json, the tokenizer and the chat
// template.
void write_model_settings(const Path& folder, const ModelSource& source, const Usage& usage,
                          const Json& settings);

// Whether write_model_weights() or write_model_settings() may have written an entry of this name.
bool is_model_folder_entry(const std::string& name);

}  // namespace temper
