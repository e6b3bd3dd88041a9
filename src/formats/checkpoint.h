#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/safetensors.h"

namespace temper {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

// A model's weights are one file, or an index and its shards.
struct WeightFiles {
  const char* single;
  const char* index;
};

// In order of preference, which is Transformers' too.
inline constexpr std::array kWeightFiles{WeightFiles{kWeightsFile, kWeightsIndexFile},
                                         WeightFiles{"pytorch_model.bin", "pytorch_model.bin.index.json"}};

inline constexpr std::array kDiffusersWeightFiles{
    WeightFiles{"diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"},
    WeightFiles{"diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json"}};

// The weights in a folder of Hugging Face's layout, from the first of kWeightFiles that is there.
TensorMap read_checkpoint(const Path& folder);

// The weights of a pipeline's "transformer" or "vae", from the first of kDiffusersWeightFiles.
TensorMap read_diffusers_checkpoint(const Path& folder);

// The shards in a folder of Meta's layout: consolidated.00.pth and on. A gap in their numbers is an Error.
std::vector<Path> meta_shards(const Path& folder);

// Whether there are weights in Hugging Face's or Meta's layout, or as a GGUF file given in place of the
// folder.
bool has_weights(const Path& folder);

// The shards that an index names. Each is a plain file name, so it cannot lead out of the index's folder.
std::set<std::string> shards_of(const Path& index);

}  // namespace temper
