#pragma once

#include <memory>
#include <optional>

#include "checkpoints/adapter.h"
#include "checkpoints/weights.h"
#include "models/language/decoder_config.h"

namespace temper {

// A model that is not loaded yet: enough to plan its memory, and then to load it once.
struct ModelSpec {
  DecoderConfig config;
  std::unique_ptr<Weights> weights;
  std::optional<Adapter> adapter;
  // Whether tensors are views of their files, so that what is not being read takes no memory.
  bool weights_are_mapped = false;
};

// An adapter as PEFT starts one, for the projections that `targets` names or else for all.
Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed,
                    const std::set<std::string>& targets = {});

// A head that the configuration ties to the embeddings is untied if another one is stored. `source` names the
// tensors' file or folder in messages.
ModelSpec stored_spec(DecoderConfig config, TensorMap tensors, const Path& source);

// The type in which the model's projections are stored, if any of them is quantised.
std::optional<DType> stored_quantization(const ModelSpec& model);

}  // namespace temper
