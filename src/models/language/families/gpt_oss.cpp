// gpt-oss: experts with biases and a clamped SwiGLU, a sink in each head's softmax, and a window in every
// other layer.

#include "base/error.h"
#include "base/json.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"
#include "models/language/gguf/gguf_writing.h"
#include "models/language/mlx_config.h"

namespace temper::gpt_oss {
namespace {

Layer make_layer(const DecoderConfig& config, int64_t index) {
  DenseLayer layer(config, index);
  layer.attention.sinks = layer.parameter("self_attn.sinks", "attn_sinks.weight", config.heads);
  layer.mlp.norm = layer.norm("post_attention_layernorm", "post_attention_norm", config.width);
  ExpertsOptions experts = layer.experts_at("mlp.", "router");
  experts.activation = ops::Activation::kClampedSilu;
  experts.gate_up.storage = experts.down.storage = ExpertStorage::kGptOss;
  return {attention_block(layer.attention), experts_block(experts)};
}

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  DecoderConfig& config = reader.config;
  reader.read_attention_bias();
  config.mlp_bias = true;
  reader.read_experts("num_experts_per_tok", "intermediate_size");
  fields.require(reader.accept("experts_per_token"), config.experts.used);
  fields.require(reader.accept("swiglu_limit"), ops::kClampedSiluLimit);
  fields.require(reader.accept("swiglu_alpha"), 1.702);
  reader.read_windows([](int64_t layer) { return layer % 2 == 0; });
  reader.expect_stated_rope();
  config.make_layer = make_layer;
}

void read_gguf(GgufConfigReader& keys) {
  keys.read_experts("num_experts_per_tok", "intermediate_size");
  keys.json["num_local_experts"] = keys.count("expert_count");
  keys.json.erase("num_experts");
  keys.read_windows(keys.count("attention.sliding_window"), 2);
  if (!keys.json.contains("rope_scaling")) keys.json["rope_scaling"] = {{"rope_type", "default"}};
}

std::string_view obstacle(const DecoderConfig& config) {
  if (!config.attention_out_bias) return "attention without biases";
  if (config.tied_embeddings) return "a head that is tied to the embeddings";
  return window_period(config) == 2 ? "" : "this order of windowed layers";
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  settings["layer_types"] = windowed_layer_types(config);
  if (settings["rope_scaling"].is_null()) settings["rope_scaling"] = {{"rope_type", "default"}};
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  if (const std::string_view found = obstacle(config); !found.empty()) return found;
  return config.layers < 2 ? "only windowed layers" : "";
}

}  // namespace

Family family() {
  return {.model_type = "gpt_oss",
          .architecture = "GptOssForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 131072, "num_key_value_heads": 8,
                          "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
                          "attention_bias": true, "num_experts": 128, "num_experts_per_tok": 4})",
          .read = read,
          .gguf = {.name = "gpt-oss",
                   .output_biases = true,
                   .own_keys = {"expert_count"},
                   .any_yarn = true,
                   .windows = true,
                   .read = read_gguf,
                   .obstacle = obstacle},
          .mlx = {.experts = "experts",
                  .attention_biases = true,
                  .windows = MlxArchitecture::Windows::kOwn,
                  .any_yarn = true,
                  .write = write_mlx,
                  .obstacle = obstacle_in_mlx},
          .overflows_f16 = true};
}

}  // namespace temper::gpt_oss
