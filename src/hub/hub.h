#pragma once

#include <functional>
#include <string>

#include "base/files.h"
#include "hub/settings.h"

namespace temper {

constexpr const char* kPipelineIndexFile = "model_index.json";  // marks an image model

enum class ModelFiles {
  kTokenizer,      // configuration, tokenizer and chat template
  kConfiguration,  // as kTokenizer, but Temper must be able to run the model
  kAll,            // the weights too
};

struct GgufMetadata;
using GgufCheck = std::function<void(const GgufMetadata&)>;

// Optional checks that throw for a model that Temper cannot run, before its weights are downloaded.
struct ModelChecks {
  std::function<void(const Path& config_file)> config;
  GgufCheck gguf;  // if given, the tensors' types are checked too
};

// The folder or GGUF file that holds `model`. One that exists is returned as it is. Anything else must be a
// Hugging Face id, as hub/names.h has it: the files not yet in Hugging Face's cache are downloaded into it,
// and the result is the snapshot's folder, or the GGUF file in it that the id chooses.
Path locate_model(const std::string& model, ModelFiles files, const ModelChecks& checks = {});

// The commit of a folder or file that locate_model has given for an id.
std::string commit_of_cached(const Path& path);

// The second half of locate_model, for an id, with settings that need not come from the environment.
Path download_model(const std::string& id, ModelFiles files, const HubSettings& settings,
                    const ModelChecks& checks = {});

}  // namespace temper
