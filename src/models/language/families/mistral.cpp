// Mistral: Llama with a sliding window in every layer.

#include "models/language/config_reader.h"

namespace temper::mistral {
namespace {

void read(ConfigReader& reader) {
  reader.read_windows([](int64_t /*layer*/) { return true; });
}

}  // namespace

Family family() {
  GgufArchitecture gguf = llama::family().gguf;
  gguf.is_read = false;
  return {.model_type = "mistral",
          .architecture = "MistralForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 131072,
                          "num_key_value_heads": 8, "sliding_window": 4096})",
          .read = read,
          .gguf = gguf,
          .mlx = llama::family().mlx};
}

}  // namespace temper::mistral
