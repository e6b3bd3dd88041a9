#include "models/language/decoder_config.h"

#include <algorithm>

namespace temper {

std::vector<Layer> layers_of(const DecoderConfig& config) {
  std::vector<Layer> layers(config.layers);
  for (int64_t i = 0; i < config.layers; ++i) layers[i] = config.make_layer(config, i);
  return layers;
}

Module final_norm_of(const DecoderConfig& config) {
  return {.name = kFinalNormModule, .gguf_name = "output_norm", .out = config.width, .offset = config.norm_offset};
}

std::vector<Module> all_modules(const DecoderConfig& config) {
  std::vector<Module> all{
      {kEmbeddingModule, "token_embd", ModuleKind::kEmbedding, config.vocabulary, config.width}};
  for (const Layer& layer : layers_of(config)) std::ranges::copy(modules_of(layer), std::back_inserter(all));
  all.push_back(final_norm_of(config));
  if (!config.tied_embeddings)
    all.push_back({kHeadModule, "output", ModuleKind::kHead, config.vocabulary, config.width});
  return all;
}

}  // namespace temper
