#pragma once

#include <optional>
#include <string>

#include "hub/hub.h"
#include "models/blueprint.h"

namespace temper {

// What a MODEL argument stands for.
struct ModelSource {
  Path folder;           // the base model's files
  std::string name;      // how to find them again: an absolute path or a Hugging Face id
  std::string revision;  // with an id, its commit
  std::optional<Path> adapter;

  DecoderConfig config() const { return read_decoder_config(config_file(folder)); }
};

// `model` is a model's folder, a Hugging Face id, or an adapter's folder, which stands for its base plus
// itself. `adapter` is the folder of an adapter to put on the model, or empty.
ModelSource find_model(const std::string& model, const std::string& adapter, ModelFiles files);

// Reads the adapter, if there is one, and the checkpoint's headers.
Blueprint open_blueprint(const ModelSource& source, const DecoderConfig& config);

}  // namespace temper
