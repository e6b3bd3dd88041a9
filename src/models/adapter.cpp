#include "models/adapter.h"

#include <cmath>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "models/json_fields.h"

namespace temper {
namespace {

// PEFT adds a key for each new variant of LoRA, so the keys known to leave the result alone are listed, and
// any other must be switched off.
const std::set<std::string> kHarmlessKeys{
    "auto_mapping",    "base_model_name_or_path", "corda_config",   "ensure_weight_tying", "eva_config",
    "exclude_modules", "inference_mode",          "layers_pattern", "layers_to_transform", "loftq_config",
    "lora_dropout",    "megatron_core",           "peft_version",   "qalora_group_size",   "revision",
    "runtime_config",  "target_modules",          "task_type"};
const std::set<std::string> kReadKeys{"peft_type",  "r",    "lora_alpha",
                                      "use_rslora", "bias", "init_lora_weights"};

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

}  // namespace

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
