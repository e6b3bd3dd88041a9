#include "models/language/tensor_names.h"

#include <fmt/format.h>

namespace temper {

LayerModules layer_modules(const DecoderConfig& config, int64_t layer) {
  const Family& family = config.family;
  const auto module = [&](const char* name, const char* gguf_name, ModuleKind kind, int64_t out) {
    return Module{fmt::format("model.layers.{}.{}", layer, name), fmt::format("blk.{}.{}", layer, gguf_name),
                  kind, out};
  };
  const auto norm = [&](const char* name, const char* gguf_name, int64_t size) {
    return module(name, gguf_name, ModuleKind::kNorm, size);
  };
  const auto projection = [&](const char* name, const char* gguf_name, int64_t out, int64_t in, bool bias) {
    Module each = module(name, gguf_name, ModuleKind::kProjection, out);
    each.in = in;
    each.has_bias = bias;
    return each;
  };
  const int64_t width = config.width;
  const int64_t q_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_heads * config.head_size;

  LayerModules modules{.attention_norm = norm("input_layernorm", "attn_norm", width),
                       .mlp_norm = norm("post_attention_layernorm", "ffn_norm", width)};
  if (family.head_norms) {
    modules.q_norm = norm("self_attn.q_norm", "attn_q_norm", config.head_size);
    modules.k_norm = norm("self_attn.k_norm", "attn_k_norm", config.head_size);
  }
  if (family.output_norms) {
    modules.attention_output_norm = norm("post_attention_layernorm", "post_attention_norm", width);
    modules.mlp_norm = norm("pre_feedforward_layernorm", "ffn_norm", width);
    modules.mlp_output_norm = norm("post_feedforward_layernorm", "post_ffw_norm", width);
  }
  auto& [qkv, attention_out, gate_up, down] = modules.projections;
  if (family.fused_projections) {
    qkv = {projection("self_attn.qkv_proj", "attn_qkv", q_width + 2 * kv_width, width, config.qkv_bias)};
    gate_up = {projection("mlp.gate_up_proj", "ffn_up", 2 * config.mlp_width, width, config.mlp_bias)};
  } else {
    qkv = {projection("self_attn.q_proj", "attn_q", q_width, width, config.qkv_bias),
           projection("self_attn.k_proj", "attn_k", kv_width, width, config.qkv_bias),
           projection("self_attn.v_proj", "attn_v", kv_width, width, config.qkv_bias)};
    qkv[0].adjacent_in_gguf = qkv[1].adjacent_in_gguf = family.adjacent_in_gguf;
    gate_up = {projection("mlp.gate_proj", "ffn_gate", config.mlp_width, width, config.mlp_bias),
               projection("mlp.up_proj", "ffn_up", config.mlp_width, width, config.mlp_bias)};
  }
  attention_out = {projection("self_attn.o_proj", "attn_output", width, q_width, config.attention_out_bias)};
  down = {projection("mlp.down_proj", "ffn_down", width, config.mlp_width, config.mlp_bias)};
  return modules;
}

std::vector<Module> all_modules(const DecoderConfig& config) {
  std::vector<Module> all{
      {kEmbeddingModule, "token_embd", ModuleKind::kEmbedding, config.vocabulary, config.width}};
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const LayerModules each = layer_modules(config, layer);
    all.insert(all.end(), {each.attention_norm, each.q_norm, each.k_norm, each.attention_output_norm,
                           each.mlp_norm, each.mlp_output_norm});
    for (const auto& group : each.projections) all.insert(all.end(), group.begin(), group.end());
  }
  all.push_back({kFinalNormModule, "output_norm", ModuleKind::kNorm, config.width});
  if (!config.tied_embeddings)
    all.push_back({kHeadModule, "output", ModuleKind::kHead, config.vocabulary, config.width});
  std::erase_if(all, [](const Module& module) { return module.name.empty(); });
  return all;
}

}  // namespace temper
