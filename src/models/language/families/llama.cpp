// Llama 1 to 3.3, SmolLM 1 and 2, and the many models in their shape.

#include "models/language/config_reader.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::llama {
namespace {

void read(ConfigReader& reader) {
  reader.read_attention_bias();
  reader.config.mlp_bias = reader.fields.flag(reader.claim("mlp_bias"), false);
}

// Mistral's files have Llama's architecture, and only their window tells them apart.
bool take_window(Json& config, int64_t window) {
  if (config["attention_bias"] == true || config["mlp_bias"] == true) return false;
  config.update({{"architectures", Json::array({"MistralForCausalLM"})},
                 {"model_type", "mistral"},
                 {"sliding_window", window}});
  return true;
}

}  // namespace

Family family() {
  return {.model_type = "llama",
          .architecture = "LlamaForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048})",
          .read = read,
          .gguf = {.name = "llama",
                   .adjacent_rope = true,
                   .output_biases = true,
                   .long_rope = true,
                   .llama3_rope = true,
                   .read = [](GgufConfigReader& keys) { keys.read_biases(); },
                   .take_window = take_window,
                   .is_70b =
                       [](const DecoderConfig& config) {
                         return config.layers == 80 && config.kv_heads != config.heads;
                       }},
          .mlx = {.attention_biases = true, .windows = MlxArchitecture::Windows::kListed, .long_rope = true}};
}

}  // namespace temper::llama
