// Phi-3 and Phi-4: Llama with fused projections, and perhaps RoPE on only part of a head.

#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::phi3 {
namespace {

Layer make_layer(const DecoderConfig& config, int64_t index) {
  DenseLayer layer(config, index);
  const int64_t qkv_width = (config.heads + 2 * config.kv_heads) * config.head_size;
  layer.attention.qkv = {layer.projection("self_attn.qkv_proj", "attn_qkv", qkv_width, config.width, false,
                                          GgufLayout::Output::kValues)};
  layer.mlp.gate_up = {
      layer.projection("mlp.gate_up_proj", "ffn_up", 2 * config.mlp_width, config.width, false)};
  return layer.blocks();
}

void read(ConfigReader& reader) {
  reader.read_windows([](int64_t /*layer*/) { return true; });
  reader.claim("partial_rotary_factor");
  reader.claim("auto_map");  // the model's own code went into Transformers, and configurations still name it
  reader.config.make_layer = make_layer;
}

void read_gguf(GgufConfigReader& keys) {
  keys.json["original_max_position_embeddings"] =
      keys.count("rope.scaling.original_context_length", keys.count("context_length"));
}

// llama.cpp tells Phi-3 from Phi-4 by this key.
void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  keys.count("attention.sliding_window", config.window);
}

bool take_window(Json& config, int64_t window) {
  config["sliding_window"] = window;
  return true;
}

}  // namespace

Family family() {
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5})",
          .read = read,
          .gguf = {.name = "phi3",
                   .any_head_size = false,
                   .partial_rope = true,
                   .long_rope = true,
                   .read = read_gguf,
                   .write = write_gguf,
                   .take_window = take_window},
          .mlx = {.any_head_size = false, .scaled_rope = false, .long_rope = true}};
}

}  // namespace temper::phi3
