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
      .epsilon = config.norm_epsilon,
      .scale = 1 / std::sqrt(static_cast<float>(config.score_divisor())),
      .soft_cap = config.attention_cap,
      .window = windowed ? config.window : 0};
  if (config.is_rotated(index))
    attention.rotation = {windowed ? config.window_rope.value_or(config.rope) : config.rope,
                          config.rotated_size()};
  if (config.family.gguf.adjacent_rope)
    attention.qkv[0].gguf.adjacent_head_size = attention.qkv[1].gguf.adjacent_head_size = config.head_size;
  attention.qkv[0].gguf.factor = gguf_query_factor(config);

  mlp = {.norm = norm("post_attention_layernorm", "ffn_norm", width),
         .gate_up = {projection("mlp.gate_proj", "ffn_gate", config.mlp_width, width, config.mlp_bias),
                     projection("mlp.up_proj", "ffn_up", config.mlp_width, width, config.mlp_bias)},
         .down = projection("mlp.down_proj", "ffn_down", width, config.mlp_width, config.mlp_bias, kMlp),
         .activation = config.activation,
         .epsilon = config.norm_epsilon};
}

Module DenseLayer::norm(const char* name, const char* gguf_name, int64_t size) const {
  return {.name = fmt::format("model.layers.{}.{}", index_, name),
          .gguf_name = fmt::format("blk.{}.{}", index_, gguf_name),
          .out = size,
          .offset = config_.norm_offset};
}

Module DenseLayer::projection(const char* name, const char* gguf_name, int64_t out, int64_t in, bool bias,
                              GgufLayout::Output output) const {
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
