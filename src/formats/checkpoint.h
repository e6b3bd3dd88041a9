#pragma once

#include "base/files.h"
#include "formats/safetensors.h"

namespace temper {

// The weights in a model's folder: model.safetensors, or else model.safetensors.index.json and its shards.
TensorMap read_checkpoint(const Path& folder);

}  // namespace temper
