#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace temper {

// A language model's modules outside its layers, as Hugging Face's checkpoints name them.
constexpr const char* kEmbeddingModule = "model.embed_tokens";
constexpr const char* kHeadModule = "lm_head";
constexpr const char* kFinalNormModule = "model.norm";

enum class ModuleKind { kEmbedding, kHead, kNorm, kProjection };

// How a GGUF file's copy of a module differs from Hugging Face's.
struct GgufLayout {
  // What a projection gives. llama-quantize spends more bits on these two.
  enum class Output { kOther, kValues, kMlp };

  // If not 0, rows are ordered for RoPE on adjacent pairs in heads of this size: see row_in_halves().
  int64_t adjacent_head_size = 0;
  float factor = 1;  // of the values, where llama.cpp would scale attention's scores otherwise
  Output output = Output::kOther;
  int64_t layer = 0;
};

// A named part of a model. Its tensors are `name + ".weight"` and perhaps `name + ".bias"`, and the same with
// `gguf_name`.
struct Module {
  std::string name;       // "model.layers.0.self_attn.q_proj"; empty if the model lacks the module
  std::string gguf_name;  // "blk.0.attn_q"
  ModuleKind kind = ModuleKind::kNorm;
  int64_t out = 0;
  int64_t in = 0;  // 0 for a norm
  bool has_bias = false;
  float offset = 0;  // Gemma's norms multiply by 1 + weight. A GGUF file holds that sum
  GgufLayout gguf;
  bool is_bare = false;               // `name` is a parameter's own, such as "A_log", and takes no ".weight"
  std::vector<int64_t> stored_shape;  // of a vector of `out` values that is stored with more dimensions

  std::string weight_name() const { return is_bare ? name : name + ".weight"; }
  std::vector<int64_t> shape() const {
    if (!stored_shape.empty()) return stored_shape;
    return in > 0 ? std::vector{out, in} : std::vector{out};
  }
};

// Makes the modules under one path, for a model that is never a GGUF file.
struct ModulePath {
  std::string path;  // with its last dot
  bool has_bias = false;

  Module norm(const char* name, int64_t size) const { return {.name = path + name, .out = size}; }
  std::vector<Module> projections(std::initializer_list<const char*> names, int64_t out, int64_t in) const {
    std::vector<Module> modules;
    for (const char* name : names)
      modules.push_back({path + name, "", ModuleKind::kProjection, out, in, has_bias});
    return modules;
  }
};

}  // namespace temper
