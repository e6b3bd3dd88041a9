// Gemma 3: Gemma 2 with norms on the heads in place of attention's soft cap, and five windowed layers in
// six, which have a RoPE of their own.

#include "base/json.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"
#include "models/language/gguf/gguf_writing.h"

namespace temper::gemma3 {
namespace {

void read(ConfigReader& reader) {
  reader.fields.require("attn_logit_softcapping", nullptr);
  gemma2::family().read(reader);
  reader.claim("rope_local_base_freq");
  reader.has_head_norms = true;
  reader.config.make_layer = [](const DecoderConfig& config, int64_t index) {
    return DenseLayer(config, index).add_head_norms().add_output_norms().blocks();
  };
}

void read_gguf(GgufConfigReader& keys) {
  keys.read_query_scalar(family().gguf);
  keys.read_soft_cap("final_logit_softcapping", 0);
  keys.read_windows(keys.count("attention.sliding_window", 0), 6);
  keys.json["rope_local_base_freq"] = keys.real("rope.freq_base_swa", 10000);
}

std::string_view ollama_obstacle(const DecoderConfig& config) {
  if (window_period(config) == 6 && config.window_rope.value_or(config.rope).theta == 10000) return "";
  return "Ollama takes Gemma 3's usual order of windowed layers and their usual theta for granted";
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  settings["sliding_window_pattern"] = window_period(config).value();
  settings["rope_local_base_freq"] = config.window_rope.value_or(config.rope).theta;
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  if (config.logit_cap != 0) return "a soft cap on the logits";
  return window_period(config).value_or(INT64_MAX) > config.layers ? "this order of windowed layers" : "";
}

}  // namespace

Family family() {
  return {.model_type = "gemma3_text",
          .architecture = "Gemma3ForCausalLM",
          .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                          "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "head_dim": 256, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                          "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
                          "rope_local_base_freq": 10000})",
          .read = read,
          .gguf = {.name = "gemma3",
                   .gelu = true,
                   .logit_cap = GgufArchitecture::SoftCap::kOptional,
                   .layers_of_wide_scale = 62,
                   .windows = true,
                   .window_theta = true,
                   .read = read_gguf,
                   .ollama_obstacle = ollama_obstacle},
          .mlx = {.gelu = MlxArchitecture::Gelu::kTanh,
                  .windows = MlxArchitecture::Windows::kOwn,
                  .write = write_mlx,
                  .obstacle = obstacle_in_mlx},
          .overflows_f16 = true,
          .multimodal_type = "gemma3",
          .vision_prefixes = {"vision_tower.", "multi_modal_projector."}};
}

}  // namespace temper::gemma3
