// Qwen3.5, 3.6 and 3.8: Gated DeltaNet in three layers of four, and gated attention in the last. Norms
// multiply by 1 + weight. For text alone, their RoPE over three axes is the plain one.

#include <charconv>

#include "base/error.h"
#include "base/json.h"
#include "models/blocks/gated_delta_net.h"
#include "models/language/config_reader.h"
#include "models/language/dense_layer.h"
#include "models/language/gguf/gguf_keys.h"
#include "models/language/mlx_config.h"

namespace temper::qwen3_5 {
namespace {

ops::DeltaHeads delta_heads(const DecoderConfig& config) {
  return {config.setting("linear_num_key_heads"), config.setting("linear_num_value_heads"),
          config.setting("linear_key_head_dim"), config.setting("linear_value_head_dim"),
          config.in_gguf_order ? ops::HeadOrder::kTiled : ops::HeadOrder::kGrouped};
}

std::shared_ptr<const Block> delta_net(const DecoderConfig& config, const DenseLayer& layer) {
  const ops::DeltaHeads heads = delta_heads(config);
  const auto from_input = [&](const char* name, const char* gguf_name, int64_t out) {
    return layer.projection(name, gguf_name, out, config.width, false);
  };
  GatedDeltaNetOptions net{
      .norm = layer.attention.norm,
      .qkv = from_input("linear_attn.in_proj_qkv", "attn_qkv", heads.qkv_width()),
      .z = from_input("linear_attn.in_proj_z", "attn_gate", heads.value_width()),
      .b = from_input("linear_attn.in_proj_b", "ssm_beta", heads.value_heads),
      .a = from_input("linear_attn.in_proj_a", "ssm_alpha", heads.value_heads),
      .conv = layer.convolution("linear_attn.conv1d", "ssm_conv1d", heads.qkv_width(),
                                config.setting("linear_conv_kernel_dim")),
      .a_log = layer.parameter("linear_attn.A_log", "ssm_a", heads.value_heads),
      .dt_bias = layer.parameter("linear_attn.dt_bias", "ssm_dt.bias", heads.value_heads),
      .head_norm = layer.norm("linear_attn.norm", "ssm_norm", heads.value_size),
      .out = layer.projection("linear_attn.out_proj", "ssm_out", config.width, heads.value_width(), false),
      .heads = heads,
      .epsilon = config.norm_epsilon};
  net.head_norm.offset = 0;
  net.qkv.gguf.output = GgufLayout::Output::kValues;
  net.a_log.gguf.negative_exponential = true;
  net.qkv.gguf.rows = net.conv.gguf.rows = {2 * heads.key_width(), heads.value_size, heads.key_heads};
  net.z.gguf.rows = net.out.gguf.cols = {0, heads.value_size, heads.key_heads};
  net.b.gguf.rows = net.a.gguf.rows = net.a_log.gguf.cols = net.dt_bias.gguf.cols = {0, 1, heads.key_heads};
  for (Module* each : {&net.qkv, &net.z, &net.b, &net.a, &net.conv, &net.a_log, &net.dt_bias, &net.out})
    each->gguf.in_use = config.in_gguf_order;
  return gated_delta_net_block(net);
}

Layer make_layer(const DecoderConfig& config, int64_t index) {
  DenseLayer layer(config, index);
  layer.add_head_norms();
  layer.attention.gated = true;
  layer.attention.qkv.front().out *= 2;
  layer.mlp.norm = layer.norm("post_attention_layernorm", "post_attention_norm", config.width);
  const auto mixer = config.is_recurrent(index) ? delta_net(config, layer) : attention_block(layer.attention);
  if (config.experts.count == 0) return {mixer, gated_mlp_block(layer.mlp)};
  Module gate = layer.projection("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1, config.width, false);
  gate.kind = ModuleKind::kAuxiliary;
  return {mixer, shared_expert_block(
                     layer.experts_at("mlp.", "gate"),
                     layer.mlp_at("mlp.shared_expert.", config.experts.shared_width, "_shexp"), gate)};
}

void read(ConfigReader& reader) {
  const JsonFields& fields = reader.fields;
  reader.config.norm_offset = 1;
  reader.read_attention_bias();
  reader.has_head_norms = true;
  reader.claim("partial_rotary_factor");
  fields.require(reader.accept("attn_output_gate"), true);
  fields.allow_only(reader.accept("output_gate_type"), {"swish", "silu"});
  fields.allow_only("hidden_act", {"swish", "silu"});
  for (const char* key : {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
                          "linear_value_head_dim", "linear_conv_kernel_dim"})
    fields.count(reader.claim(key), {}, 1 << 12);
  reader.read_recurrent_layers("linear_attention", [&](int64_t layer) {
    return (layer + 1) % fields.count("full_attention_interval", 4) != 0;
  });
  reader.config.make_layer = make_layer;
}

// The layer that predicts a second token. GGUF has it after the others.
bool is_unused(const DecoderConfig& config, std::string_view name) {
  int64_t block = 0;
  if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), block);
  return name.starts_with("mtp.") || name.starts_with("model.mtp.") || block >= config.layers;
}

void read_gguf(GgufConfigReader& keys) {
  keys.key("rope.dimension_sections");
  const int64_t value_heads = keys.count("ssm.time_step_rank");
  const int64_t interval = keys.count("full_attention_interval", 4);
  const Json types =
      keys.by_layer("attention.recurrent_layers", interval, "linear_attention", "full_attention");
  keys.json.update({{"layer_types", types},
                    {"attention_bias", false},
                    {"partial_rotary_factor", keys.json.value("partial_rotary_factor", 1.0)},
                    {"linear_conv_kernel_dim", keys.count("ssm.conv_kernel")},
                    {"linear_num_key_heads", keys.count("ssm.group_count")},
                    {"linear_num_value_heads", value_heads},
                    {"linear_key_head_dim", keys.count("ssm.state_size")},
                    {"linear_value_head_dim", keys.count("ssm.inner_size") / value_heads}});
}

int64_t attention_interval(const DecoderConfig& config) {
  return std::ranges::find(config.recurrent, false) - config.recurrent.begin() + 1;
}

bool has_regular_layers(const DecoderConfig& config) {
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (config.is_recurrent(layer) == ((layer + 1) % attention_interval(config) == 0)) return false;
  }
  return true;
}

void write_gguf(const DecoderConfig& config, GgufKeys& keys) {
  const ops::DeltaHeads heads = delta_heads(config);
  keys.count("full_attention_interval", attention_interval(config));
  keys.count("ssm.conv_kernel", config.setting("linear_conv_kernel_dim"));
  keys.count("ssm.group_count", heads.key_heads);
  keys.count("ssm.time_step_rank", heads.value_heads);
  keys.count("ssm.state_size", heads.key_size);
  keys.count("ssm.inner_size", heads.value_width());
  // The pairs take the three axes in turn.
  const int64_t pairs = config.rotated_size() / 2;
  keys.list("rope.dimension_sections", 4,
            [&](int64_t axis) { return axis < 3 ? (pairs + 2 - axis) / 3 : 0; });
}

std::string_view obstacle(const DecoderConfig& config) {
  const ops::DeltaHeads heads = delta_heads(config);
  if (heads.key_size != heads.value_size) return "keys and values of different sizes in Gated DeltaNet";
  if (config.qkv_bias) return "these biases";
  return has_regular_layers(config) ? "" : "this order of layers";
}

void write_mlx(const DecoderConfig& config, Json& settings) {
  Json rope = mlx_rope_parameters(config.rope);
  rope["partial_rotary_factor"] = config.unrotated_size > 0 ? settings["partial_rotary_factor"] : Json(1.0);
  state_rope_parameters(rope, settings);
  settings["full_attention_interval"] = attention_interval(config);
}

std::string_view obstacle_in_mlx(const DecoderConfig& config) {
  const int64_t interval = attention_interval(config);
  return interval > 1 && interval <= config.layers && has_regular_layers(config) ? ""
                                                                                 : "this order of layers";
}

}  // namespace

Family family() {
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 32768, "vocab_size": 248320,
                          "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
                          "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
                          "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
          .read = read,
          .gguf = {.name = "qwen35",
                   .own_keys = {"nextn_predict_layers", "rope.dimension_sections"},
                   .partial_rope = true,
                   .read = read_gguf,
                   .write = write_gguf,
                   .obstacle = obstacle},
          .mlx = {.always_wrapped = true,
                  .attention_biases = true,
                  .rope_parameters = true,
                  .write = write_mlx,
                  .obstacle = obstacle_in_mlx},
          .overflows_f16 = true,
          .multimodal_type = "qwen3_5",
          .always_multimodal = true,
          .vision_prefixes = {"visual.", "vision_tower."},
          .is_unused = is_unused};
}

}  // namespace temper::qwen3_5
