#include "models/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "models/json_fields.h"

namespace temper {
namespace {

// PEFT adds a key for each new variant of LoRA, so the keys known to leave the result alone are listed, and
// any other must be switched off.
const std::set<std::string> kHarmlessKeys{"auto_mapping",      "corda_config",   "ensure_weight_tying",
                                          "eva_config",        "inference_mode", "layers_pattern",
                                          "loftq_config",      "megatron_core",  "peft_version",
                                          "qalora_group_size", "runtime_config", "task_type"};
const std::set<std::string> kReadKeys{"base_model_name_or_path",
                                      "bias",
                                      "exclude_modules",
                                      "init_lora_weights",
                                      "layers_to_transform",
                                      "lora_alpha",
                                      "lora_dropout",
                                      "peft_type",
                                      "r",
                                      "revision",
                                      "target_modules",
                                      "use_rslora"};

void refuse_variants(const Json& json, const JsonFields& fields) {
  fields.require("peft_type", "LORA");
  fields.require("bias", "none");
  // The other ways to start an adapter (PiSSA, OLoRA, LoftQ...) also change the base weights.
  if (const Json* start = fields.find("init_lora_weights"); start != nullptr && !start->is_boolean() &&
                                                            *start != "gaussian" && *start != "eva" &&
                                                            *start != "orthogonal") {
    fields.require("init_lora_weights", true);
  }
  for (const auto& [key, value] : json.items()) {
    if (kHarmlessKeys.contains(key) || kReadKeys.contains(key) || value.empty() || value == false) continue;
    fail("{}: the adapter uses {}, which Temper does not support", fields.source(), to_text(key));
  }
}

// A list's items, or a single number.
std::set<std::string> items_of(const Json* value) {
  std::set<std::string> items;
  if (value == nullptr || value->is_string()) return items;
  for (const Json& item : *value) items.insert(item.is_string() ? item.get<std::string>() : to_text(item));
  return items;
}

}  // namespace

bool Adapter::adapts(const std::string& module) const {
  if (targets.empty())
    return tensors.contains(adapter_key(module, 'A')) || tensors.contains(adapter_key(module, 'B'));
  const auto names_it = [&](const std::string& name) {
    return module == name || module.ends_with("." + name);
  };
  const auto holds_it = [&](const std::string& layer) {
    return module.find("." + layer + ".") != std::string::npos;
  };
  return std::any_of(targets.begin(), targets.end(), names_it) &&
         std::none_of(excluded.begin(), excluded.end(), names_it) &&
         (layers.empty() || targets.contains(module) || std::any_of(layers.begin(), layers.end(), holds_it));
}

float Adapter::scale() const {
  const auto r = static_cast<double>(rank);
  return static_cast<float>(alpha / (rank_stabilised ? std::sqrt(r) : r));
}

std::string adapter_key(const std::string& module, char matrix) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module, matrix);
}

Adapter read_adapter(const Path& folder) {
  const Json json = read_json_object(folder / kAdapterConfigFile);
  const JsonFields fields(json, (folder / kAdapterConfigFile).string());
  refuse_variants(json, fields);
  Adapter adapter{.rank = fields.count("r"),
                  .alpha = fields.positive("lora_alpha"),
                  .rank_stabilised = fields.flag("use_rslora", false),
                  .base_model = fields.text("base_model_name_or_path", ""),
                  .base_revision = fields.text("revision", ""),
                  .source = folder / kAdapterWeightsFile};
  if (adapter.rank > kMaxRank) fields.reject("r", fmt::format("at most {}", kMaxRank));
  if (const Json* dropout = fields.find("lora_dropout"); dropout != nullptr && *dropout != 0)
    adapter.dropout = fields.positive("lora_dropout");
  if (const Json* excluded = fields.find("exclude_modules"); excluded == nullptr || !excluded->is_string()) {
    adapter.targets = items_of(fields.find("target_modules"));
    adapter.excluded = items_of(excluded);
    adapter.layers = items_of(fields.find("layers_to_transform"));
  }
  adapter.tensors = read_safetensors(adapter.source);
  return adapter;
}

void write_adapter(const Path& folder, const Adapter& adapter) {
  const bool whole = adapter.alpha == std::floor(adapter.alpha) && adapter.alpha < 1e9;
  const Json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", adapter.base_model},
                    {"revision", adapter.base_revision.empty() ? Json() : Json(adapter.base_revision)},
                    {"r", adapter.rank},
                    {"lora_alpha", whole ? Json(static_cast<int64_t>(adapter.alpha)) : Json(adapter.alpha)},
                    {"lora_dropout", 0.0},
                    {"target_modules", adapter.targets},
                    {"bias", "none"},
                    {"fan_in_fan_out", false},
                    {"use_rslora", adapter.rank_stabilised},
                    {"use_dora", false},
                    {"inference_mode", true}};
  write_safetensors(folder / kAdapterWeightsFile, adapter.tensors);
  write_file(folder / kAdapterConfigFile, to_text(config, 2) + "\n");
}

}  // namespace temper
