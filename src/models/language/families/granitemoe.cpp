// Granite's mixtures of experts, with multipliers for the embeddings, the scores and each branch, and a
// divisor for the logits.

#include <cmath>

#include "base/json.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::granitemoe {
namespace {

Layer make_layer(const DecoderConfig& config, int64_t index) {
  const DenseLayer layer(config, index);
  ExpertsOptions experts = layer.experts_at("block_sparse_moe.", "router");
  const std::string path = experts.router.parent();
  experts.router.stored_name = path + ".router.layer";
  experts.gate_up.stored_name = path + ".input_linear";
  experts.down.stored_name = path + ".output_linear";
  return {attention_block(layer.attention), experts_block(experts)};
}

void read(ConfigReader& reader) {
  DecoderConfig& config = reader.config;
  const auto multiplier = [&](const char* key) { return reader.fields.positive(reader.accept(key), 1); };
  reader.read_attention_bias();
  reader.read_experts("num_experts_per_tok", "intermediate_size");
  config.embedding_scale = static_cast<float>(multiplier("embedding_multiplier"));
  config.residual_scale = static_cast<float>(multiplier("residual_multiplier"));
  config.logit_divisor = static_cast<float>(multiplier("logits_scaling"));
  config.query_scalar = std::pow(multiplier("attention_multiplier"), -2);
  config.make_layer = make_layer;
}

// For llama.cpp, a scale of 0 is none.
void read_gguf(GgufConfigReader& keys) {
  const auto scale = [&](const char* name, double otherwise) {
    return keys.real(name, 0) > 0 ? keys.real(name) : otherwise;
  };
  keys.read_experts("num_experts_per_tok", "intermediate_size");
  keys.json["num_local_experts"] = keys.count("expert_count");
  keys.json.erase("num_experts");
  keys.json.update({{"attention_bias", keys.file.tensors.contains("blk.0.attn_q.bias")},
                    {"embedding_multiplier", scale("embedding_scale", 1)},
                    {"residual_multiplier", scale("residual_scale", 1)},
                    {"logits_scaling", scale("logit_scale", 1)},
                    {"attention_multiplier",
                     scale("attention.scale", 1 / std::sqrt(keys.json["head_dim"].get<double>()))}});
}

void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  keys.real("embedding_scale", config.embedding_scale);
  keys.real("residual_scale", config.residual_scale);
  keys.real("logit_scale", config.logit_divisor);
  keys.real("attention.scale", 1 / std::sqrt(config.score_divisor()));
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  settings["attention_bias"] = config.qkv_bias;
  for (const char* key :
       {"embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier"}) {
    if (settings[key].is_null()) settings[key] = 1.0;
  }
}

}  // namespace

Family family() {
  return {.model_type = "granitemoe",
          .architecture = "GraniteMoeForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "num_experts": 8,
                          "num_experts_per_tok": 2})",
          .read = read,
          .gguf = {.name = "granitemoe",
                   .adjacent_rope = true,
                   .output_biases = true,
                   .own_scale = true,
                   .own_keys = {"expert_count"},
                   .read = read_gguf,
                   .write = write_gguf},
          .mlx = {.attention_biases = true, .any_head_size = false, .long_rope = true, .write = write_mlx}};
}

}  // namespace temper::granitemoe
