#pragma once

#include <set>
#include <string>

#include "base/files.h"
#include "formats/safetensors.h"

namespace temper {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

// The weights in a model's folder: model.safetensors, or else model.safetensors.index.json and its shards.
TensorMap read_checkpoint(const Path& folder);

// The shards that an index names. Each is a plain file name, so it cannot lead out of the index's folder.
std::set<std::string> shards_of(const Path& index);

}  // namespace temper
