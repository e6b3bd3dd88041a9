// Qwen2 and 2.5: Llama with biases on queries, keys and values.

#include "base/json.h"
#include "models/language/config_reader.h"

namespace temper::qwen2 {
namespace {

void read(ConfigReader& reader) {
  reader.fields.require(reader.claim("attention_bias"), true);
  reader.config.qkv_bias = true;
  reader.read_late_windows();
}

}  // namespace

Family family() {
  return {.model_type = "qwen2",
          .architecture = "Qwen2ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 32,
                          "sliding_window": 4096, "max_window_layers": 28})",
          .read = read,
          .gguf = {.name = "qwen2",
                   .any_head_size = false,
                   .is_70b = [](const DecoderConfig& config) { return config.layers == 80; }},
          .mlx = {.any_head_size = false, .long_rope = true},
          .overflows_f16 = true};
}

}  // namespace temper::qwen2
