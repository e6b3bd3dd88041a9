#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace temper {

// A language model's modules outside its layers, as Hugging Face's checkpoints name them.
constexpr const char* kEmbeddingModule = "model.embed_tokens";
constexpr const char* kHeadModule = "lm_head";
constexpr const char* kFinalNormModule = "model.norm";

enum class ModuleKind {
  kEmbedding,
  kHead,
  kNorm,  // or any other tensor that a block reads as f32
  kProjection,
  kExperts,    // a projection for each expert
  kAuxiliary,  // a projection such as a router, which is never quantised by us and takes LoRA only by name
};

// Value heads that share key heads. Hugging Face has those of one key head together, where GGUF goes through
// all key heads in turn.
struct HeadTiling {
  int64_t first = 0;  // where the value heads start
  int64_t size = 0;   // of one; 0 for a dimension without any
  int64_t key_heads = 0;

  // For each of `count` places in one order, the place in the other. Empty if there are no such heads.
  std::vector<int64_t> sources(int64_t count, bool in_gguf_order) const;
};

// How a GGUF file's copy of a module differs from Hugging Face's.
struct GgufLayout {
  // What a projection gives. llama-quantize spends more bits on these two.
  enum class Output { kOther, kValues, kMlp };

  // If not 0, rows are ordered for RoPE on adjacent pairs in heads of this size: see row_in_halves().
  int64_t adjacent_head_size = 0;
  float factor = 1;  // of the values, where llama.cpp would scale attention's scores otherwise
  Output output = Output::kOther;
  int64_t layer = 0;
  bool negative_exponential = false;  // it holds -exp(value)
  // A vector has only columns. Quantised columns cannot be moved, so a model that comes from a GGUF file
  // computes in that file's order, and its modules say so.
  HeadTiling rows, cols;
  bool in_use = false;
};

// How Hugging Face's checkpoints of a family hold its experts. A model has them as [experts, out, in], with
// the gate's rows first.
enum class ExpertStorage {
  kAsInModel,
  kOneByOne,  // experts.N.gate_proj.weight, up_proj and down_proj
  kGptOss,    // the gate's rows are the even ones, and floats are transposed
};

// A named part of a model, with a weight and perhaps a bias.
struct Module {
  std::string name;       // "model.layers.0.self_attn.q_proj"; empty if the model lacks the module
  std::string gguf_name;  // "blk.0.attn_q"
  ModuleKind kind = ModuleKind::kNorm;
  int64_t out = 0;  // of a norm without a name: it has no weights, and so many ones stand for them
  int64_t in = 0;   // 0 for a norm
  bool has_bias = false;
  float offset = 0;  // Gemma's norms multiply by 1 + weight. A GGUF file holds that sum
  GgufLayout gguf;
  // `name` is a parameter's own, such as "A_log", and takes no ".weight". Nor does a vector's `gguf_name`.
  bool is_bare = false;
  std::vector<int64_t> stored_shape;  // of a vector of `out` values that is stored with more dimensions
  float factor = 1;                   // a constant of the model that is folded into a norm as it loads
  bool is_parameter = false;          // to PEFT, since the module is no torch.nn.Linear
  std::string stored_name;            // what checkpoints call the module, if Transformers renames it
  int64_t experts = 0;
  ExpertStorage storage = ExpertStorage::kAsInModel;

  bool is_linear() const { return kind >= ModuleKind::kProjection; }
  bool is_quantizable() const { return kind == ModuleKind::kProjection || kind == ModuleKind::kExperts; }
  bool is_convolution() const { return stored_shape.size() == 3; }  // [channels, 1, taps]
  bool is_gate_up() const { return experts > 0 && name.ends_with("gate_up_proj"); }
  std::string parent() const { return name.substr(0, name.rfind('.')); }
  int64_t all_rows() const { return std::max<int64_t>(experts, 1) * out; }

  std::string weight_name() const { return is_bare ? name : name + ".weight"; }
  std::string bias_name() const { return name + (is_bare ? "_bias" : ".bias"); }
  std::string gguf_weight_name() const { return is_bare && in == 0 ? gguf_name : gguf_name + ".weight"; }
  std::vector<int64_t> shape() const;
  std::vector<int64_t> bias_shape() const;
  std::vector<int64_t> gguf_shape() const;  // without the dimensions of 1 that a vector has

  // Of experts' gate_up_proj, as files may hold it: gate_proj and up_proj, each for all experts.
  std::vector<Module> halves() const;
  // The rows of such a half within the whole.
  std::vector<int64_t> rows_of_half(int64_t half) const;
  // For each row in the model's order, the row in a checkpoint's and in PEFT's, or the reverse. Empty if they
  // are the same.
  std::vector<int64_t> row_sources(bool in_model_order) const;
  std::vector<int64_t> column_sources(bool in_model_order) const;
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
