// Qwen3: Llama with a norm on each head's queries and keys.

#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"

namespace temper::qwen3 {
namespace {

void read(ConfigReader& reader) {
  reader.read_attention_bias();
  reader.read_late_windows();
  reader.has_head_norms = true;
  reader.config.make_layer = [](const DecoderConfig& config, int64_t index) {
    return DenseLayer(config, index).add_head_norms().blocks();
  };
}

}  // namespace

Family family() {
  return {.model_type = "qwen3",
          .architecture = "Qwen3ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 32,
                          "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28})",
          .read = read,
          .gguf = {.name = "qwen3"},
          .mlx = {.long_rope = true, .rope_parameters = true}};
}

}  // namespace temper::qwen3
