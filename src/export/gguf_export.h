#pragma once

#include "export/export_types.h"
#include "export/merged_model.h"
#include "formats/gguf.h"
#include "text/codec.h"

namespace temper {

// All keys of a model for which gguf_obstacle() finds nothing. Each way in which llama.cpp will tokenise
// otherwise gets a warning.
GgufMetadata gguf_metadata(const std::string& name, const DecoderConfig& config, const TextCodec& codec,
                           const ExportType& type);

// What GGUF's tensors of this module are multiplied by: see gguf_query_factor().
float gguf_factor(const DecoderConfig& config, const Module& module);

void write_gguf_model(const Path& file, const GgufMetadata& metadata, MergedModel& model,
                      const ExportType& type, const ExportProgress& progress);

}  // namespace temper
