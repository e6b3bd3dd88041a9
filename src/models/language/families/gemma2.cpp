// Gemma 2: Gemma with a norm after each branch, soft caps, and a window in every other layer.

#include "base/error.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::gemma2 {
namespace {

void read(ConfigReader& reader) {
  gemma::family().read(reader);
  DecoderConfig& config = reader.config;
  config.query_scalar = reader.positive_or_zero("query_pre_attn_scalar");
  config.attention_cap = static_cast<float>(reader.positive_or_zero("attn_logit_softcapping"));
  config.logit_cap = static_cast<float>(reader.positive_or_zero("final_logit_softcapping"));
  reader.read_windows(
      [&](int64_t layer) { return (layer + 1) % reader.fields.count("sliding_window_pattern") != 0; });
  config.make_layer = [](const DecoderConfig& model, int64_t index) {
    return DenseLayer(model, index).add_output_norms().blocks();
  };
}

void read_gguf(GgufConfigReader& keys) {
  keys.read_query_scalar(family().gguf);
  keys.read_soft_cap("attn_logit_softcapping", 50);
  keys.read_soft_cap("final_logit_softcapping", 30);
  keys.read_windows(keys.has("attention.sliding_window") ? keys.count("attention.sliding_window", 0) : 4096,
                    2);
  const double theta = keys.json["rope_theta"];
  if (const double local = keys.real("rope.freq_base_swa", theta); local != theta)
    fail("expected {} to be {}, as for all layers, found {}", keys.key("rope.freq_base_swa"), theta, local);
}

// llama.cpp would assume a window.
void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  if (config.window == 0) keys.count("attention.sliding_window", config.context);
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  return config.attention_cap == 0 || config.logit_cap == 0 ? "no soft caps" : "";
}

}  // namespace

Family family() {
  return {.model_type = "gemma2",
          .architecture = "Gemma2ForCausalLM",
          .defaults = R"({"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
                          "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
                          "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2,
                          "attn_logit_softcapping": 50, "final_logit_softcapping": 30})",
          .read = read,
          .gguf = {.name = "gemma2",
                   .gelu = true,
                   .untied_head = false,
                   .attention_cap = GgufArchitecture::SoftCap::kAlways,
                   .logit_cap = GgufArchitecture::SoftCap::kAlways,
                   .layers_of_wide_scale = 46,
                   .windows = true,
                   .read = read_gguf,
                   .write = write_gguf},
          .mlx = {.gelu = MlxArchitecture::Gelu::kTanh,
                  .untied_head = false,
                  .scaled_rope = false,
                  .obstacle = obstacle_in_mlx},
          .overflows_f16 = true};
}

}  // namespace temper::gemma2
