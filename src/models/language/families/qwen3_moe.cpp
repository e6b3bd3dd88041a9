// Qwen3's mixtures of experts.

#include <algorithm>

#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::qwen3_moe {
namespace {

bool is_sparse(const DecoderConfig& config, int64_t index) {
  const Json dense = Json::parse(config.family_settings.at("mlp_only_layers"));
  return std::ranges::count(dense, Json(index)) == 0 &&
         (index + 1) % config.setting("decoder_sparse_step") == 0;
}

Layer make_layer(const DecoderConfig& config, int64_t index) {
  DenseLayer layer(config, index);
  layer.add_head_norms();
  if (!is_sparse(config, index)) return layer.blocks();
  ExpertsOptions experts = layer.experts_at("mlp.", "gate");
  experts.gate_up.storage = experts.down.storage = ExpertStorage::kOneByOne;
  return {attention_block(layer.attention), experts_block(experts)};
}

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  reader.read_attention_bias();
  reader.read_windows([](int64_t /*layer*/) { return true; },
                      fields.flag(reader.claim("use_sliding_window"), false));
  reader.has_head_norms = true;
  reader.read_experts("num_experts_per_tok", "moe_intermediate_size");
  reader.config.experts.renormalize = fields.flag(reader.accept("norm_topk_prob"), false);
  fields.count(reader.claim("decoder_sparse_step"));
  fields.list(reader.claim("mlp_only_layers"));
  reader.config.make_layer = make_layer;
}

void read_gguf(GgufConfigReader& keys) {
  keys.read_experts("num_experts_per_tok", "moe_intermediate_size");
  keys.json["norm_topk_prob"] = true;
}

std::string_view obstacle(const DecoderConfig& config) {
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!is_sparse(config, layer)) return "layers without experts";
  }
  return "";
}

}  // namespace

Family family() {
  return {.model_type = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 4,
                          "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
                          "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": []})",
          .read = read,
          .gguf = {.name = "qwen3moe", .own_keys = {"expert_count"}, .read = read_gguf, .obstacle = obstacle},
          .mlx = {.scaled_rope = false}};
}

}  // namespace temper::qwen3_moe
