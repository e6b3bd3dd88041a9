// Gemma: Llama with GeGLU, scaled embeddings, and norms that multiply by 1 + weight.

#include <cmath>

#include "models/language/config_reader.h"

namespace temper::gemma {
namespace {

void read(ConfigReader& reader) {
  DecoderConfig& config = reader.config;
  config.norm_offset = 1;
  config.embedding_scale = std::sqrt(static_cast<float>(config.width));
  reader.read_attention_bias();
  const bool renamed = reader.fields.find("hidden_activation") != nullptr;
  reader.read_activation(renamed ? "hidden_activation" : "hidden_act");
  // The first configurations say "gelu" for the approximation that the model was trained with.
  if (!renamed && reader.fields.text("hidden_act") == "gelu") config.activation = ops::Activation::kGeluTanh;
}

}  // namespace

Family family() {
  return {.model_type = "gemma",
          .architecture = "GemmaForCausalLM",
          .defaults = R"({"hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
                          "num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": true})",
          .read = read,
          .gguf = {.name = "gemma", .gelu = true, .untied_head = false},
          .mlx = {.gelu = MlxArchitecture::Gelu::kExact, .untied_head = false, .scaled_rope = false}};
}

}  // namespace temper::gemma
