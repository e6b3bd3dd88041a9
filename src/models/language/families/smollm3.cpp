// SmolLM3: Llama with no RoPE in every fourth layer.

#include "base/json.h"
#include "models/language/config_reader.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::smollm3 {
namespace {

void read(ConfigReader& reader) {
  llama::family().read(reader);
  const JsonFields& fields = reader.fields;
  DecoderConfig& config = reader.config;
  if (fields.find("no_rope_layers") != nullptr) {
    config.unrotated = reader.layer_list("no_rope_layers", 0, 1);
  } else {
    const int64_t interval = fields.count("no_rope_layer_interval");
    for (int64_t i = 1; i <= config.layers; ++i) config.unrotated.push_back(i % interval == 0);
  }
  reader.read_windows([&](int64_t layer) { return !config.is_rotated(layer); },
                      fields.flag(reader.claim("use_sliding_window"), false));
}

void read_gguf(GgufConfigReader& keys) {
  keys.read_biases();
  const Json rotated = keys.by_layer("attention.rope_pattern", 4, 1, 0);
  keys.json["no_rope_layers"] = rotated;
}

// mlx-lm takes no longer list than there are layers.
void write_mlx(const DecoderConfig& config, Json& settings) {
  Json& rotated = settings["no_rope_layers"] = Json::array();
  for (int64_t layer = 0; layer < config.layers; ++layer) rotated.push_back(config.is_rotated(layer) ? 1 : 0);
}

}  // namespace

Family family() {
  return {.model_type = "smollm3",
          .architecture = "SmolLM3ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 4,
                          "rope_theta": 2e6, "tie_word_embeddings": true, "no_rope_layer_interval": 4})",
          .read = read,
          .gguf = {.name = "smollm3", .adjacent_rope = true, .unrotated_period = 4, .read = read_gguf},
          .mlx = {.attention_biases = true,
                  .windows = MlxArchitecture::Windows::kListed,
                  .long_rope = true,
                  .write = write_mlx}};
}

}  // namespace temper::smollm3
