#pragma once

#include <string>

#include "jobs/export/merged_model.h"
#include "jobs/export/usage.h"

// A merged model as a folder in Hugging Face's layout.
namespace temper {

// `type` is a floating-point one, or kNF4 for the projections, with bf16 for the rest.
void write_model_weights(const Path& folder, MergedModel& model, DType type, int64_t shard_bytes,
                         const ExportProgress& progress);

// Writes all but the weights: config.json, generation_config.json, the tokenizer and the chat template.
void write_model_settings(const Path& folder, const ModelSource& source, const DecoderConfig& config,
                          const Usage& usage, DType type);

// Whether write_model_weights() or write_model_settings() may have written an entry of this name.
bool is_model_folder_entry(const std::string& name);

}  // namespace temper
