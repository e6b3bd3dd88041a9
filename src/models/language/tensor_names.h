#pragma once

#include <string>
#include <vector>

#include "models/language/decoder_config.h"

// The one list of a decoder's tensors, with their names in Hugging Face's checkpoints and in GGUF.
namespace temper {

constexpr const char* kEmbeddingModule = "model.embed_tokens";
constexpr const char* kHeadModule = "lm_head";
constexpr const char* kFinalNormModule = "model.norm";

enum class ModuleKind { kEmbedding, kHead, kNorm, kProjection };

// Its tensors are `name + ".weight"` and perhaps `name + ".bias"`, and the same with `gguf_name`.
struct Module {
  std::string name;       // "model.layers.0.self_attn.q_proj"; empty if the family lacks it
  std::string gguf_name;  // "blk.0.attn_q"
  ModuleKind kind = ModuleKind::kNorm;
  int64_t out = 0;
  int64_t in = 0;  // 0 for a norm
  bool has_bias = false;
  bool adjacent_in_gguf =
      false;  // there, within each head, row i is row 2i and row head_size / 2 + i is row 2i + 1

  std::vector<int64_t> shape() const { return in > 0 ? std::vector{out, in} : std::vector{out}; }
};

struct LayerModules {
  Module attention_norm, q_norm, k_norm, attention_output_norm, mlp_norm, mlp_output_norm;
  // Projections of one input: into attention, out of it, into the MLP and out of it.
  std::array<std::vector<Module>, 4> projections;
};

LayerModules layer_modules(const DecoderConfig& config, int64_t layer);

// The embeddings, each layer's modules, the last norm and, unless it is tied, the head.
std::vector<Module> all_modules(const DecoderConfig& config);

}  // namespace temper
