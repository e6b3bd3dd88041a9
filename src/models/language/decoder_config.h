#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "models/block.h"
#include "models/blocks/rope_table.h"
#include "models/language/family.h"

namespace temper {

// Attention and a gated MLP, as in Llama.
Layer llama_layer(const DecoderConfig& config, int64_t index);

struct ExpertsConfig {
  int64_t count = 0;  // 0 for a dense model
  int64_t used = 0;   // by each token
  int64_t width = 0;
  int64_t shared_width = 0;  // of an expert that every token takes, or 0
  bool renormalize = true;   // as in ops::Route

  bool operator==(const ExpertsConfig&) const = default;
};

struct DecoderConfig {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t context = 0;  // the longest sequence that the model was made for
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  RopeConfig rope;

  Family family = llama::family();
  // The family's recipe. A pass, its cache and the list of tensors follow only from the blocks that it gives,
  // which may differ from layer to layer: the sizes above and the settings below are what it starts from.
  std::function<Layer(const DecoderConfig&, int64_t index)> make_layer = llama_layer;
  std::map<std::string, std::string> family_settings;  // keys that only the recipe knows, and their JSON

  ops::Activation activation = ops::Activation::kSilu;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  float norm_offset = 0;  // as Module::offset
  float embedding_scale = 1;
  int64_t unrotated_size = 0;  // the last values of a head, which RoPE leaves alone
  double query_scalar = 0;     // scores are divided by its root; 0 for the head size
  float attention_cap = 0;     // soft caps, or 0
  float logit_cap = 0;
  int64_t window = 0;                     // the keys that a windowed layer's query sees, its own included
  std::vector<bool> windowed;             // for each layer, or empty for none
  std::vector<bool> unrotated;            // layers without RoPE, in the same form
  std::optional<RopeConfig> window_rope;  // for windowed layers, if theirs differs
  std::optional<QueryGrowth> query_growth;
  std::vector<bool> recurrent;  // layers that have something else in the place of attention
  ExpertsConfig experts;
  float residual_scale = 1;  // of each branch
  float logit_divisor = 1;
  int64_t per_layer_width = 0;       // of each layer's own input, if there are such
  int64_t per_layer_vocabulary = 0;  // the rows of their table
  bool in_gguf_order = false;        // see GgufLayout::in_use
  bool multimodal = false;           // the decoder is the language part of a checkpoint that also sees
  bool mxfp4_experts = false;        // as the checkpoint says of itself
  int64_t stored_vocabulary = 0;     // the base's own, where `vocabulary` is an adapter's; else 0

  int64_t rotated_size() const { return head_size - unrotated_size; }
  double score_divisor() const { return query_scalar > 0 ? query_scalar : static_cast<double>(head_size); }
  bool is_windowed(int64_t layer) const { return !windowed.empty() && windowed[layer]; }
  bool is_recurrent(int64_t layer) const { return !recurrent.empty() && recurrent[layer]; }
  // Whether other programs have the decoder inside a model that also sees: that of the checkpoint or, for a
  // GGUF file, of its original.
  bool has_multimodal_paths() const { return multimodal || (in_gguf_order && family.always_multimodal); }
  // A whole number or a flag among family_settings.
  int64_t setting(const char* key) const;
  // The residual stream is held divided by residual_scale, which spares scaling the branches. The norms that
  // read it then take this epsilon.
  float stream_epsilon() const { return norm_epsilon / (residual_scale * residual_scale); }
  bool is_rotated(int64_t layer) const { return unrotated.empty() || !unrotated[layer]; }
};

// Whether the same weights give the same logits, however the two configurations were written.
bool compute_alike(const DecoderConfig& a, const DecoderConfig& b);

std::vector<Layer> layers_of(const DecoderConfig& config);
Module final_norm_of(const DecoderConfig& config);
Module per_layer_table_of(const DecoderConfig& config);
// The embeddings, any table of per-layer inputs, each layer's modules, the last norm and, unless it is tied,
// the head.
std::vector<Module> all_modules(const DecoderConfig& config);
// The weights of its checkpoint that config.json shows to be other than 16-bit floats.
std::map<std::string, DType> stated_types(const DecoderConfig& config);

}  // namespace temper
