#include "models/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "models/json_fields.h"
#include "models/tensor_names.h"
#include "text/tokenizer/pattern.h"

namespace temper {
namespace {

constexpr std::string_view kKeyPrefix = "base_model.model.";

// PEFT adds a key for each new variant of LoRA, so the keys known to leave the result alone are listed, and
// any other must be switched off.
const std::set<std::string> kHarmlessKeys{
    "auto_mapping",  "corda_config", "eva_config",        "inference_mode", "layers_pattern", "loftq_config",
    "megatron_core", "peft_version", "qalora_group_size", "runtime_config", "task_type"};
const std::set<std::string> kReadKeys{"base_model_name_or_path",
                                      "bias",
                                      "ensure_weight_tying",
                                      "exclude_modules",
                                      "init_lora_weights",
                                      "layers_to_transform",
                                      "lora_alpha",
                                      "lora_dropout",
                                      "modules_to_save",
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

// Replaces the start of a module's path, which may be part of a key.
std::string moved(std::string path, std::string_view from, std::string_view to) {
  const size_t at = path.starts_with(kKeyPrefix) ? kKeyPrefix.size() : 0;
  return path.compare(at, from.size(), from) == 0 ? path.replace(at, from.size(), to) : path;
}

// In a multimodal model, the decoder's modules have longer paths, which were once the other way round.
std::string long_path(const std::string& path) { return moved(path, "model.", "model.language_model."); }
std::string short_path(const std::string& path) {
  return moved(moved(path, "model.language_model.", "model."), "language_model.", "");
}

// A list's items, or a single number.
std::set<std::string> items_of(const Json* value) {
  std::set<std::string> items;
  if (value == nullptr || value->is_string()) return items;
  for (const Json& item : *value)
    items.insert(item.is_string() ? short_path(item.get<std::string>()) : to_text(item));
  return items;
}

// Empty unless the value is a string, which PEFT matches against a module's whole path as the model spells
// it.
std::function<bool(const std::string&)> pattern_of(const JsonFields& fields, const char* key,
                                                   bool multimodal) {
  const Json* value = fields.find(key);
  if (value == nullptr || !value->is_string()) return {};
  const std::string place = fmt::format("{}: \"{}\"", fields.source(), key);
  const std::string source = *value == "all-linear" ? ".*_proj" : fields.text(key);
  const Pattern pattern =
      naming(place, [&] { return Pattern::perl_regex(fmt::format(R"(\A(?:{})\z)", source)); });
  return [=](const std::string& module) {
    const auto matches = [&](const std::string& path) {
      return naming(place, [&] { return !pattern.find_all(path).empty(); });
    };
    return multimodal ? matches(long_path(module)) || matches("language_model." + module) : matches(module);
  };
}

std::set<std::string> whole_modules_of(const JsonFields& fields) {
  std::set<std::string> modules;
  if (const Json* given = fields.find("modules_to_save"); given != nullptr && !given->is_array())
    fields.reject("modules_to_save", "a list");
  for (const std::string& name : items_of(fields.find("modules_to_save"))) {
    const char* module = names_module(name, kHeadModule) ? kHeadModule : kEmbeddingModule;
    if (!names_module(name, module)) fields.reject("modules_to_save", "a list of embed_tokens and lm_head");
    modules.insert(module);
  }
  return modules;
}

Adapter settings_of(const JsonFields& fields) {
  Adapter adapter{.rank = fields.count("r"),
                  .alpha = fields.positive("lora_alpha"),
                  .rank_stabilised = fields.flag("use_rslora", false),
                  .base_model = fields.text("base_model_name_or_path", ""),
                  .base_revision = fields.text("revision", ""),
                  .targets = items_of(fields.find("target_modules")),
                  .excluded = items_of(fields.find("exclude_modules")),
                  .layers = items_of(fields.find("layers_to_transform")),
                  .whole_modules = whole_modules_of(fields),
                  .ties_whole_modules = fields.flag("ensure_weight_tying", false)};
  if (adapter.rank > kMaxRank) fields.reject("r", fmt::format("at most {}", kMaxRank));
  if (const Json* dropout = fields.find("lora_dropout"); dropout != nullptr && *dropout != 0)
    adapter.dropout = fields.positive("lora_dropout");
  if (adapter.dropout >= 1) fields.reject("lora_dropout", "below 1");
  return adapter;
}

}  // namespace

bool names_module(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

bool Adapter::adapts(const std::string& module) const {
  if (excluded_pattern && excluded_pattern(module)) return false;
  if (targets.empty() && !target_pattern)
    return tensors.contains(adapter_key(module, 'A')) || tensors.contains(adapter_key(module, 'B'));
  const auto names_it = [&](const std::string& name) { return names_module(name, module); };
  const auto holds_it = [&](const std::string& layer) {
    return module.find("." + layer + ".") != std::string::npos;
  };
  return (targets.empty() ? target_pattern(module) : std::any_of(targets.begin(), targets.end(), names_it)) &&
         std::none_of(excluded.begin(), excluded.end(), names_it) &&
         (layers.empty() || targets.contains(module) || std::any_of(layers.begin(), layers.end(), holds_it));
}

float Adapter::scale() const {
  const auto r = static_cast<double>(rank);
  return static_cast<float>(alpha / (rank_stabilised ? std::sqrt(r) : r));
}

std::string adapter_key(const std::string& module, char matrix) {
  return fmt::format("{}{}.lora_{}.weight", kKeyPrefix, module, matrix);
}

std::string whole_module_key(const std::string& module) {
  return fmt::format("{}{}.weight", kKeyPrefix, module);
}

std::string base_of_adapter(const Path& folder) {
  const Json json = read_json_object(folder / kAdapterConfigFile);
  const JsonFields fields(json, (folder / kAdapterConfigFile).string());
  const std::string revision = fields.text("revision", "");
  return fields.text("base_model_name_or_path", "") + (revision.empty() ? "" : "@" + revision);
}

Adapter read_adapter(const Path& folder) {
  const Json json = read_json_object(folder / kAdapterConfigFile);
  const JsonFields fields(json, (folder / kAdapterConfigFile).string());
  refuse_variants(json, fields);
  Adapter adapter = settings_of(fields);
  adapter.source = folder / kAdapterWeightsFile;
  bool has_long_paths = false;
  for (auto& [key, tensor] : read_safetensors(adapter.source)) {
    has_long_paths |= short_path(key) != key;
    if (!adapter.tensors.emplace(short_path(key), std::move(tensor)).second)
      fail("{}: the tensor {} is there under two names", adapter.source.string(), to_text(key));
  }
  adapter.target_pattern = pattern_of(fields, "target_modules", has_long_paths);
  adapter.excluded_pattern = pattern_of(fields, "exclude_modules", has_long_paths);
  return adapter;
}

void write_adapter(const Path& folder, const Adapter& adapter) {
  const bool whole = adapter.alpha == std::floor(adapter.alpha) && adapter.alpha < 1e9;
  Json config{{"peft_type", "LORA"},
              {"task_type", adapter.for_images ? Json() : Json("CAUSAL_LM")},
              {"base_model_name_or_path", adapter.base_model},
              {"revision", adapter.base_revision.empty() ? Json() : Json(adapter.base_revision)},
              {"r", adapter.rank},
              {"lora_alpha", whole ? Json(static_cast<int64_t>(adapter.alpha)) : Json(adapter.alpha)},
              {"lora_dropout", adapter.dropout},
              {"target_modules", adapter.targets},
              {"bias", "none"},
              {"fan_in_fan_out", false},
              {"use_rslora", adapter.rank_stabilised},
              {"use_dora", false},
              {"inference_mode", true}};
  for (const std::string& module : adapter.whole_modules)
    config["modules_to_save"].push_back(module.substr(module.rfind('.') + 1));
  if (adapter.ties_whole_modules) config["ensure_weight_tying"] = true;
  TensorMap tensors;
  for (const auto& [key, tensor] : adapter.tensors)
    tensors[adapter.multimodal ? long_path(key) : key] = tensor;
  if (adapter.multimodal) {
    for (Json& target : config["target_modules"]) target = long_path(target);
    config["exclude_modules"] = ".*vision_tower.*";
  }
  write_safetensors(folder / kAdapterWeightsFile, tensors);
  write_file(folder / kAdapterConfigFile, to_text(config, 2) + "\n");
}

}  // namespace temper
