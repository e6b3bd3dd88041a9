#include "models/language/decoder_config.h"

#include <algorithm>
#include <tuple>

#include "base/json.h"

namespace temper {
namespace {

auto rotation_of(const RopeConfig& rope, int64_t rotated_size) {
  return std::tuple(rope_frequencies(rope, rotated_size), rope_frequencies(rope, rotated_size, true),
                    rope.long_rope ? rope.long_rope->original_context : 0, rope.magnitude);
}

// All that decides the logits. The bindings stop compiling when DecoderConfig gains a field.
auto mathematics_of(const DecoderConfig& config) {
  const auto& [vocabulary, width, mlp_width, layers, heads, kv_heads, head_size, context, norm_epsilon,
               tied_embeddings, rope, family, make_layer, family_settings, activation, qkv_bias,
               attention_out_bias, mlp_bias, norm_offset, embedding_scale, unrotated_size, query_scalar,
               attention_cap, logit_cap, window, windowed, unrotated, window_rope, query_growth, recurrent,
               experts, residual_scale, logit_divisor, per_layer_width, per_layer_vocabulary, in_gguf_order,
               multimodal, mxfp4_experts, stored_vocabulary] = config;
  std::vector<std::pair<int64_t, bool>> attention(layers);  // each layer's window, and whether it has RoPE
  for (int64_t layer = 0; layer < layers; ++layer)
    attention[layer] = {config.is_windowed(layer) ? window : 0, config.is_rotated(layer)};
  return std::tuple(vocabulary, width, mlp_width, heads, kv_heads, head_size, norm_epsilon, tied_embeddings,
                    family.model_type, family_settings, norm_offset, embedding_scale, activation, qkv_bias,
                    attention_out_bias, mlp_bias, query_scalar, attention_cap, logit_cap, attention,
                    query_growth, recurrent, experts, residual_scale, logit_divisor, per_layer_width,
                    per_layer_vocabulary, rotation_of(rope, config.rotated_size()),
                    rotation_of(window_rope.value_or(rope), config.rotated_size()));
}

}  // namespace

int64_t DecoderConfig::setting(const char* key) const {
  const Json value = Json::parse(family_settings.at(key));
  return value.is_boolean() ? int64_t{value.get<bool>()} : value.get<int64_t>();
}

bool compute_alike(const DecoderConfig& a, const DecoderConfig& b) {
  return mathematics_of(a) == mathematics_of(b);
}

std::vector<Layer> layers_of(const DecoderConfig& config) {
  std::vector<Layer> layers(config.layers);
  for (int64_t i = 0; i < config.layers; ++i) layers[i] = config.make_layer(config, i);
  return layers;
}

Module final_norm_of(const DecoderConfig& config) {
  return {.name = std::string(config.family.final_norm),
          .gguf_name = std::string(config.family.gguf.final_norm),
          .out = config.width,
          .offset = config.norm_offset,
          .factor = 1 / config.logit_divisor};
}

Module per_layer_table_of(const DecoderConfig& config) {
  return {"model.embed_tokens_per_layer", "per_layer_token_embd", ModuleKind::kEmbedding,
          config.per_layer_vocabulary, config.layers * config.per_layer_width};
}

std::vector<Module> all_modules(const DecoderConfig& config) {
  std::vector<Module> all{
      {kEmbeddingModule, "token_embd", ModuleKind::kEmbedding, config.vocabulary, config.width}};
  if (config.per_layer_width > 0) all.push_back(per_layer_table_of(config));
  for (const Layer& layer : layers_of(config)) std::ranges::copy(modules_of(layer), std::back_inserter(all));
  all.push_back(final_norm_of(config));
  if (!config.tied_embeddings)
    all.push_back({kHeadModule, "output", ModuleKind::kHead, config.vocabulary, config.width});
  return all;
}

std::map<std::string, DType> stated_types(const DecoderConfig& config) {
  std::map<std::string, DType> types;
  for (const Module& module : all_modules(config)) {
    if (module.experts > 0 && config.mxfp4_experts) types[module.weight_name()] = DType::kMxfp4;
  }
  return types;
}

}  // namespace temper
