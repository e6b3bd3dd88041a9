#pragma once

#include <set>
#include <string>

#include "base/files.h"
#include "formats/safetensors.h"

// LoRA adapters on the host, and their folders in PEFT's layout.
namespace temper {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
constexpr int64_t kMaxRank = 1024;

struct Adapter {
  int64_t rank = 0;
  double alpha = 0;
  bool rank_stabilised = false;
  std::string base_model;     // a folder or a Hugging Face id
  std::string base_revision;  // the id's commit; may be empty
  double dropout = 0;
  // Which modules are adapted, by their paths or the ends of their paths. With no targets (PEFT also takes a
  // regular expression, which is not read) they are those that have tensors. Only `targets` is written.
  std::set<std::string> targets;
  std::set<std::string> excluded;
  std::set<std::string> layers;  // their numbers; all if empty
  TensorMap tensors;             // under PEFT's keys
  Path source;                   // the weights' file, for messages

  bool adapts(const std::string& module) const;
  float scale() const;
};

// PEFT's key for matrix 'A' or 'B' of a module.
std::string adapter_key(const std::string& module, char matrix);

// A setting that would change the result and that Temper lacks (DoRA, per-module ranks...) is an Error.
Adapter read_adapter(const Path& folder);
void write_adapter(const Path& folder, const Adapter& adapter);

}  // namespace temper
