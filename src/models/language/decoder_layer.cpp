#include "models/language/decoder_layer.h"

namespace temper {
namespace {

nn::QkvColumns qkv_columns(const nn::Linear& qkv, const DecoderConfig& config) {
  const auto& parts = qkv.projections;
  if (parts.size() == 3) return {parts[0].columns, parts[1].columns, parts[2].columns};
  const int64_t q = config.heads * config.head_size;
  const int64_t kv = config.kv_heads * config.head_size;
  return {{0, q}, {q, kv}, {q + kv, kv}};
}

}  // namespace

HostTensor WeightLoader::take(const std::string& name, const std::vector<int64_t>& shape) const {
  return TensorLoader{backend, weights, placement}.take(name, shape);
}

Tensor WeightLoader::norm(const Module& module) const {
  return TensorLoader{backend, weights, placement}.norm(module, config.family.norms_add_one ? 1 : 0);
}

DecoderLayer WeightLoader::layer(int64_t index) const {
  const LayerModules modules = layer_modules(config, index);
  DecoderLayer layer{{},
                     norm(modules.attention_norm),
                     norm(modules.mlp_norm),
                     norm(modules.q_norm),
                     norm(modules.k_norm),
                     norm(modules.attention_output_norm),
                     norm(modules.mlp_output_norm)};
  static_cast<WeightBlock&>(layer) = TensorLoader{backend, weights, placement}.block(
      modules.projections, layer.linears(), index < placement.streamed_layers);
  layer.columns = qkv_columns(layer.qkv, config);
  return layer;
}

}  // namespace temper
