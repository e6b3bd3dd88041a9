#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "checkpoints/module.h"
#include "formats/safetensors.h"

// LoRA adapters on the host, and their folders in PEFT's layout.
namespace temper {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
constexpr const char* kLoraFile = "pytorch_lora_weights.safetensors";  // where diffusers looks in a folder
constexpr int64_t kMaxRank = 1024;

struct Adapter {
  int64_t rank = 0;
  double alpha = 0;
  bool rank_stabilised = false;
  std::string base_model;     // a folder or a Hugging Face id
  std::string base_revision;  // the id's commit; may be empty
  double dropout = 0;
  // Which modules are adapted, by their paths or the ends of their paths. With neither targets nor a pattern
  // for them, they are those that have tensors. Only `targets` is written.
  std::set<std::string> targets;
  // The same for the weights of experts and routers, which PEFT adapts as parameters.
  std::set<std::string> parameters;
  // Experts' gate_up_proj has twice the rank and alpha, as PEFT has it where gate_proj and up_proj were
  // named.
  bool doubles_gate_up = false;
  std::set<std::string> excluded;
  std::set<std::string> layers;  // the adapted layers' numbers; all if empty
  // Where PEFT's settings have a regular expression in place of a list. Each takes a module's path.
  std::function<bool(const std::string&)> target_pattern, excluded_pattern;
  // The embeddings and the head, if the adapter replaces them: PEFT's modules_to_save.
  std::set<std::string> whole_modules;
  // The whole modules that are only stored with the adapter, and not trained: PEFT's save_embedding_layers.
  std::set<std::string> frozen_modules;
  // By module, the tokens whose rows the adapter replaces: PEFT's trainable_token_indices. See
  // fit_tables().
  std::map<std::string, std::vector<int64_t>> token_rows;
  bool ties_whole_modules = false;  // embeddings and head are one matrix: PEFT's ensure_weight_tying
  bool multimodal = false;          // as in DecoderConfig: the file's keys have a longer path than those here
  bool may_be_multimodal = false;   // Transformers has a class with the longer paths, and one without
  TensorMap tensors;                // under PEFT's keys
  bool for_images = false;          // PEFT has no task type for image models
  Path source;                      // the weights' file, for messages

  bool adapts(const std::string& module) const;
  bool adapts(const Module& module) const;
  bool adapts_parameter(const std::string& name) const;
  float scale() const;
  int64_t rank_of(const Module& module) const;
  float scale_of(const Module& module) const;
};

// Whether a target is the module's path or an end of it.
bool names_module(const std::string& target, const std::string& module);

// PEFT's key for matrix 'A' or 'B' of a module.
std::string adapter_key(const std::string& module, char matrix);

// PEFT's key for the weight of one of `whole_modules`: kEmbeddingModule or kHeadModule.
std::string whole_module_key(const std::string& module);

// PEFT's key for the rows of `token_rows`.
std::string token_rows_key(const std::string& module);

// A setting that would change the result and that Temper lacks (DoRA, per-module ranks...) is an Error.
Adapter read_adapter(const Path& folder);
void write_adapter(const Path& folder, const Adapter& adapter);

// The rows of the embeddings or head that an adapter holds, if any.
std::optional<int64_t> vocabulary_of(const Adapter& adapter);
std::optional<int64_t> vocabulary_of_adapter(const Path& folder);

// The base model that an adapter's folder names, as MODEL would: a path, or an id with any "@commit".
std::string base_of_adapter(const Path& folder);

}  // namespace temper
