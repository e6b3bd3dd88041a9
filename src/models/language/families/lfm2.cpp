// LFM2 and 2.5: a short gated convolution in most layers, and attention with norms on its heads in the
// others.

#include <algorithm>

#include "base/integers.h"
#include "base/json.h"
#include "models/blocks/short_conv.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"

namespace temper::lfm2 {
namespace {

Layer make_layer(const DecoderConfig& config, int64_t index) {
  DenseLayer layer(config, index);
  layer.add_head_norms();
  const std::string path = layer.attention.norm.parent();
  layer.attention.norm.name = path + ".operator_norm";
  layer.attention.q_norm.name = path + ".self_attn.q_layernorm";
  layer.attention.k_norm.name = path + ".self_attn.k_layernorm";
  layer.attention.out.name = path + ".self_attn.out_proj";
  layer.mlp.norm.name = path + ".ffn_norm";
  layer.mlp.gate_up[0].name = path + ".feed_forward.w1";
  layer.mlp.gate_up[1].name = path + ".feed_forward.w3";
  layer.mlp.down.name = path + ".feed_forward.w2";
  if (!config.is_recurrent(index)) return layer.blocks();

  const int64_t width = config.width;
  const bool bias = config.setting("conv_bias") != 0;
  ShortConvOptions conv{
      layer.attention.norm, layer.projection("conv.in_proj", "shortconv.in_proj", 3 * width, width, bias),
      layer.convolution("conv.conv", "shortconv.conv", width, config.setting("conv_L_cache")),
      layer.projection("conv.out_proj", "shortconv.out_proj", width, width, bias), config.norm_epsilon};
  conv.conv.has_bias = bias;
  return {short_conv_block(conv), gated_mlp_block(layer.mlp)};
}

// The stated width may be that of an MLP without a gate, which has a third more values for as many weights.
int64_t mlp_width_of(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  const int64_t stated = fields.count(reader.accept("block_ff_dim"), reader.config.mlp_width);
  const double multiplier = fields.positive(reader.accept("block_ffn_dim_multiplier"), 1);
  if (!fields.flag("block_auto_adjust_ff_dim", true)) return stated;
  const int64_t gated = 2 * stated / 3;
  const double width = std::clamp(multiplier * static_cast<double>(gated), 1.0, double{1 << 30});
  return round_up(static_cast<int64_t>(width), fields.count("block_multiple_of", 256));
}

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  DecoderConfig& config = reader.config;
  config.norm_epsilon = static_cast<float>(fields.positive("norm_eps", 1e-5));
  config.tied_embeddings = fields.flag("tie_embedding", config.tied_embeddings);
  config.mlp_width = mlp_width_of(reader);
  reader.has_head_norms = true;
  fields.count(reader.claim("conv_L_cache"), {}, 1 << 12);
  fields.flag(reader.claim("conv_bias"));
  fields.require("block_use_swiglu", true);
  reader.accept("block_mlp_init_scale");
  reader.accept("block_out_init_scale");
  reader.read_recurrent_layers("conv", [&](int64_t layer) {
    return fields.find("full_attn_idxs") != nullptr &&
           std::ranges::count(fields.list("full_attn_idxs"), Json(layer)) == 0;
  });
  config.make_layer = make_layer;
}

// A layer without KV heads has a convolution.
void read_gguf(GgufConfigReader& keys) {
  Json types;
  for (const int64_t heads : keys.counts("attention.head_count_kv"))
    types.push_back(heads == 0 ? "conv" : "full_attention");
  keys.json.update({{"layer_types", types},
                    {"norm_eps", keys.json["rms_norm_eps"]},
                    {"conv_L_cache", keys.count("shortconv.l_cache")},
                    {"block_auto_adjust_ff_dim", false}});
}

void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  keys.count("shortconv.l_cache", config.setting("conv_L_cache"));
  keys.list("attention.head_count_kv", config.layers,
            [&](int64_t layer) { return config.is_recurrent(layer) ? 0 : config.kv_heads; });
}

std::string_view obstacle(const DecoderConfig& config) {
  if (std::ranges::count(config.recurrent, false) == 0) return "no attention at all";
  return config.setting("conv_bias") != 0 ? "biases in its convolutions" : "";
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  Json attending;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!config.is_recurrent(layer)) attending.push_back(layer);
  }
  settings.update({{"full_attn_idxs", attending},
                   {"norm_eps", settings["rms_norm_eps"]},
                   {"block_dim", config.width},
                   {"block_ff_dim", config.mlp_width},
                   {"intermediate_size", config.mlp_width},
                   {"block_auto_adjust_ff_dim", false},
                   {"block_ffn_dim_multiplier", 1.0},
                   {"block_multiple_of", 1}});
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  const int64_t convolutions = std::ranges::count(config.recurrent, true);
  return convolutions == 0 || convolutions == config.layers ? "layers of only one kind" : "";
}

}  // namespace

Family family() {
  return {.model_type = "lfm2",
          .architecture = "Lfm2ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 128000, "intermediate_size": 12288,
                          "num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": true,
                          "conv_L_cache": 3, "conv_bias": false})",
          .read = read,
          .gguf = {.name = "lfm2",
                   .any_head_size = false,
                   .final_norm = "token_embd_norm",
                   .per_layer_sizes = true,
                   .read = read_gguf,
                   .write = write_gguf,
                   .obstacle = obstacle},
          .mlx = {.untied_head = false,
                  .any_head_size = false,
                  .scaled_rope = false,
                  .rope_parameters = true,
                  .write = write_mlx,
                  .obstacle = obstacle_in_mlx},
          .final_norm = "model.embedding_norm"};
}

}  // namespace temper::lfm2
