#include "models/language/dense_layer.h"

#include <fmt/format.h>

#include <cmath>

#include "models/language/gguf/gguf_writing.h"

namespace temper {

DenseLayer::DenseLayer(const DecoderConfig& config, int64_t index) : config_(config), index_(index) {
  using enum GgufLayout::Output;
  const int64_t width = config.width;
  const int64_t q_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_heads * config.head_size;
  const bool windowed = config.is_windowed(index);
  attention = {
      .norm = norm("input_layernorm", "attn_norm", width),
      .qkv = {projection("self_attn.q_proj", "attn_q", q_width, width, config.qkv_bias),
              projection("self_attn.k_proj", "attn_k", kv_width, width, config.qkv_bias),
              projection("self_attn.v_proj", "attn_v", kv_width, width, config.qkv_bias, kValues)},
      .out = projection("self_attn.o_proj", "attn_output", width, q_width, config.attention_out_bias),
      .heads = config.heads,
      .kv_heads = config.kv_heads,
      .head_size = config.head_size,
      .epsilon = config.stream_epsilon(),
      .scale = 1 / std::sqrt(static_cast<float>(config.score_divisor())),
      .soft_cap = config.attention_cap,
      .window = windowed ? config.window : 0};
  if (config.is_rotated(index))
    attention.rotation = {windowed ? config.window_rope.value_or(config.rope) : config.rope,
                          config.rotated_size(), config.query_growth};
  if (config.family.gguf.adjacent_rope)
    attention.qkv[0].gguf.adjacent_head_size = attention.qkv[1].gguf.adjacent_head_size = config.head_size;
  attention.qkv[0].gguf.factor = gguf_query_factor(config);

  mlp = mlp_at("mlp.", config.mlp_width);
}

GatedMlpOptions DenseLayer::mlp_at(const std::string& path, int64_t width,
                                   const std::string& gguf_ending) const {
  const bool bias = config_.mlp_bias;
  return {.norm = norm("post_attention_layernorm", "ffn_norm", config_.width),
          .gate_up = {projection(path + "gate_proj", "ffn_gate" + gguf_ending, width, config_.width, bias),
                      projection(path + "up_proj", "ffn_up" + gguf_ending, width, config_.width, bias)},
          .down = projection(path + "down_proj", "ffn_down" + gguf_ending, config_.width, width, bias,
                             GgufLayout::Output::kMlp),
          .activation = config_.activation,
          .epsilon = config_.stream_epsilon()};
}

ExpertsOptions DenseLayer::experts_at(const std::string& path, const char* router) const {
  const auto [count, used, width, shared_width, renormalize] = config_.experts;
  const bool bias = config_.mlp_bias;
  ExpertsOptions options{.norm = mlp.norm,
                         .router = projection(path + router, "ffn_gate_inp", count, config_.width, bias),
                         .gate_up = projection(path + "experts.gate_up_proj", "ffn_gate_up_exps", 2 * width,
                                               config_.width, bias),
                         .down = projection(path + "experts.down_proj", "ffn_down_exps", config_.width, width,
                                            bias, GgufLayout::Output::kMlp),
                         .used = used,
                         .renormalize = renormalize,
                         .activation = config_.activation,
                         .epsilon = config_.stream_epsilon()};
  options.router.kind = ModuleKind::kAuxiliary;
  options.router.is_parameter = true;
  for (Module* each : {&options.gate_up, &options.down}) {
    each->kind = ModuleKind::kExperts;
    each->is_bare = each->is_parameter = true;
    each->experts = count;
  }
  return options;
}

Module DenseLayer::norm(const std::string& name, const std::string& gguf_name, int64_t size) const {
  return {.name = fmt::format("model.layers.{}.{}", index_, name),
          .gguf_name = fmt::format("blk.{}.{}", index_, gguf_name),
          .out = size,
          .offset = config_.norm_offset};
}

Module DenseLayer::parameter(const char* name, const char* gguf_name, int64_t size) const {
  Module module = norm(name, gguf_name, size);
  module.offset = 0;
  module.is_bare = true;
  return module;
}

Module DenseLayer::projection(const std::string& name, const std::string& gguf_name, int64_t out, int64_t in,
                              bool bias, GgufLayout::Output output) const {
  const Module named = norm(name, gguf_name, out);
  return {named.name,
          named.gguf_name,
          ModuleKind::kProjection,
          out,
          in,
          bias,
          0,
          {.output = output, .layer = index_}};
}

DenseLayer& DenseLayer::add_head_norms() {
  attention.q_norm = norm("self_attn.q_norm", "attn_q_norm", attention.head_size);
  attention.k_norm = norm("self_attn.k_norm", "attn_k_norm", attention.head_size);
  // The norm would undo a factor of the projection.
  attention.q_norm.gguf.factor = std::exchange(attention.qkv[0].gguf.factor, 1);
  return *this;
}

DenseLayer& DenseLayer::add_output_norms() {
  attention.output_norm = norm("post_attention_layernorm", "post_attention_norm", config_.width);
  mlp.norm = norm("pre_feedforward_layernorm", "ffn_norm", config_.width);
  mlp.output_norm = norm("post_feedforward_layernorm", "post_ffw_norm", config_.width);
  return *this;
}

Layer DenseLayer::blocks() const { return {attention_block(attention), gated_mlp_block(mlp)}; }

Layer llama_layer(const DecoderConfig& config, int64_t index) { return DenseLayer(config, index).blocks(); }

}  // namespace temper
