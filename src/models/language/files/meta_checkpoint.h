#pragma once

#include "models/language/model_spec.h"

// Meta's own layout of Llama 1 to 3.3: params.json, and a consolidated.NN.pth for each tensor-parallel shard.
namespace temper {

constexpr const char* kMetaParamsFile = "params.json";

// The configuration that Transformers' conversion would write, with the generation inferred from the
// settings. Where the file leaves the vocabulary's size open, the shards beside it are asked.
DecoderConfig read_meta_params(const Path& file);

// Gives the tensors under Hugging Face's names, and the rows of q and k in its order. Each is joined only
// when it is taken.
ModelSpec meta_spec(DecoderConfig config, const Path& folder);

}  // namespace temper
