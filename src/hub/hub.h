#pragma once

#include <string>

#include "base/files.h"
#include "hub/settings.h"

namespace temper {

constexpr const char* kPipelineIndexFile = "model_index.json";  // marks an image model

enum class ModelFiles {
  kTokenizer,  // configuration, tokenizer and chat template
  kAll,        // the weights too
};

// The folder or GGUF file that holds `model`. One that exists is returned as it is. Anything else must be a
// Hugging Face id, as hub/names.h has it: the files not yet in Hugging Face's cache are downloaded into it,
// and the result is the snapshot's folder, or the GGUF file in it that the id chooses.
Path locate_model(const std::string& model, ModelFiles files);

// The second half of locate_model, for an id, with settings that need not come from the environment.
Path download_model(const std::string& id, ModelFiles files, const HubSettings& settings);

}  // namespace temper
