// Qwen3.5's mixtures of experts, which have one more expert that every token takes.

#include "models/language/config_reader.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::qwen3_5_moe {
namespace {

void read(ConfigReader& reader) {
  qwen3_5::family().read(reader);
  DecoderConfig& config = reader.config;
  reader.read_experts("num_experts_per_tok", "moe_intermediate_size");
  config.mlp_width = config.experts.shared_width =
      reader.fields.count(reader.accept("shared_expert_intermediate_size"));
}

void read_gguf(GgufConfigReader& keys) {
  qwen3_5::family().gguf.read(keys);
  keys.read_experts("num_experts_per_tok", "moe_intermediate_size");
  const int64_t width =
      keys.count("expert_shared_feed_forward_length", keys.json["intermediate_size"].get<int64_t>());
  keys.json["shared_expert_intermediate_size"] = width;
}

}  // namespace

Family family() {
  Family mixture = qwen3_5::family();
  static const std::string defaults = changed_defaults(mixture, R"({
      "num_key_value_heads": 2, "intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
      "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})");
  mixture.model_type = "qwen3_5_moe_text";
  mixture.architecture = "Qwen3_5MoeForCausalLM";
  mixture.defaults = defaults;
  mixture.read = read;
  mixture.gguf.name = "qwen35moe";
  mixture.gguf.own_keys.emplace_back("expert_count");
  mixture.gguf.read = read_gguf;
  mixture.multimodal_type = "qwen3_5_moe";
  return mixture;
}

}  // namespace temper::qwen3_5_moe
