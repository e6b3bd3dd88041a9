#include "models/blueprint.h"

#include "base/log.h"
#include "models/decoder_layer.h"

namespace temper {

Blueprint stored_blueprint(DecoderConfig config, TensorMap tensors, const Path& source) {
  const auto embedding = tensors.find("model.embed_tokens.weight");
  const auto head = tensors.find("lm_head.weight");
  if (config.tied_embeddings && embedding != tensors.end() && head != tensors.end()) {
    config.tied_embeddings = are_equal(embedding->second, head->second);
    if (config.tied_embeddings) {
      release_pages(head->second);
      tensors.erase(head);
    } else {
      warn("the configuration ties the head to the embeddings, but lm_head.weight differs; using it");
    }
  }
  return {config, stored_weights(std::move(tensors), source), std::nullopt, true};
}

std::optional<DType> stored_quantization(const Blueprint& model) {
  for (int64_t layer = 0; layer < model.config.layers; ++layer) {
    for (const auto& group : projection_shapes(model.config, layer)) {
      for (const ProjectionShape& projection : group) {
        if (const DType type = model.weights->type_of(projection.name + ".weight"); is_quantized(type))
          return type;
      }
    }
  }
  return std::nullopt;
}

}  // namespace temper
