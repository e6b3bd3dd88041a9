#include "checkpoints/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoints/adapter_layout.h"
#include "checkpoints/mlx_adapter.h"
#include "formats/pytorch/pytorch.h"
#include "text/tokenizer/pattern.h"

namespace temper {
namespace {

constexpr std::string_view kKeyPrefix = "base_model.model.";
constexpr const char* kPickledAdapterFile = "adapter_model.bin";

// PEFT adds a key for each new variant of LoRA, so the keys known to leave the result alone are listed, and
// any other must be switched off.
const std::set<std::string> kHarmlessKeys{
    "auto_mapping",  "corda_config", "eva_config",        "inference_mode", "layers_pattern", "loftq_config",
    "megatron_core", "peft_version", "qalora_group_size", "runtime_config", "task_type"};

// What PEFT writes into rank_pattern and alpha_pattern for Adapter::doubles_gate_up.
constexpr const char* kGateUpPattern = R"(.*\.gate_up_proj)";
// The parts of a model that see or hear.
constexpr std::array kOtherMedia{"vision_tower", "multi_modal_projector", "audio_tower",
                                 "visual",       "embed_vision",          "embed_audio"};

// Call once the settings have been read.
void refuse_variants(const JsonFields& fields) {
  fields.require("bias", "none");
  // The other ways to start an adapter (PiSSA, OLoRA, LoftQ...) also change the base weights.
  if (const Json* start = fields.find("init_lora_weights"); start != nullptr && !start->is_boolean() &&
                                                            *start != "gaussian" && *start != "eva" &&
                                                            *start != "orthogonal") {
    fields.require("init_lora_weights", true);
  }
  for (const std::string& key : fields.unread_keys()) {
    const Json& value = fields.at(key.c_str());
    if (kHarmlessKeys.contains(key) || value.empty() || value == false) continue;
    fail("{}: the adapter uses {}, which Temper does not support", fields.source(), to_text(key));
  }
}

// Replaces the start of a module's path, which may be part of a key.
std::string moved(std::string path, std::string_view from, std::string_view to) {
  const size_t at = path.starts_with(kKeyPrefix) ? kKeyPrefix.size() : 0;
  return path.compare(at, from.size(), from) == 0 ? path.replace(at, from.size(), to) : path;
}

// In a multimodal model, the decoder's modules have longer paths, whose two prefixes older Transformers
// swapped.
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

// A string is a regular expression, which PEFT matches against a module's whole path. Else the result is
// empty.
std::function<bool(const std::string&)> pattern_of(const JsonFields& fields, const char* key,
                                                   bool multimodal) {
  const Json* value = fields.find(key);
  if (value == nullptr || !value->is_string()) return {};
  const std::string place = fmt::format("{}: \"{}\"", fields.source(), key);
  const std::string source = *value == "all-linear" ? ".*" : fields.text(key);
  const Pattern pattern =
      naming(place, [&] { return Pattern::perl_regex(fmt::format(R"(\A(?:{})\z)", source)); });
  return [=](const std::string& module) {
    const auto matches = [&](const std::string& path) {
      return naming(place, [&] { return !pattern.find_all(path).empty(); });
    };
    return multimodal ? matches(long_path(module)) || matches("language_model." + module) : matches(module);
  };
}

bool is_for_vision(const std::string& path) {
  return std::ranges::any_of(kOtherMedia, [&](const char* part) { return contains(path, part); });
}

// The embeddings or the head, whichever a name in the settings under `key` means.
const char* table_named(const std::string& name, const JsonFields& fields, const char* key) {
  const char* module = names_module(name, kHeadModule) ? kHeadModule : kEmbeddingModule;
  if (!names_module(name, module)) fields.reject(key, "a list of embed_tokens and lm_head");
  return module;
}

std::set<std::string> whole_modules_of(const JsonFields& fields) {
  std::set<std::string> modules;
  if (const Json* given = fields.find("modules_to_save"); given != nullptr && !given->is_array())
    fields.reject("modules_to_save", "a list");
  for (const std::string& name : items_of(fields.find("modules_to_save"))) {
    if (!is_for_vision(name)) modules.insert(table_named(name, fields, "modules_to_save"));
  }
  return modules;
}

// In trainable_token_indices, a list is for the embeddings, and an object has a list for each module.
std::map<std::string, std::vector<int64_t>> token_rows_of(const JsonFields& fields) {
  constexpr const char* kKey = "trainable_token_indices";
  const Json* given = fields.find(kKey);
  std::map<std::string, std::vector<int64_t>> rows;
  if (given == nullptr || given->empty()) return rows;
  const Json lists = given->is_object() ? *given : Json::object({{kEmbeddingModule, *given}});
  const auto is_id = [](const Json& id) { return id.is_number_unsigned() && id <= 1 << 30; };
  for (const auto& [name, list] : lists.items()) {
    if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_id))
      fields.reject(kKey, "a list of token ids");
    list.get_to(rows[table_named(short_path(name), fields, kKey)]);
  }
  return rows;
}

Path adapter_weights_in(const Path& folder) {
  const bool pickled =
      !path_exists(folder / kAdapterWeightsFile) && path_exists(folder / kPickledAdapterFile);
  return folder / (pickled ? kPickledAdapterFile : kAdapterWeightsFile);
}

TensorMap read_adapter_weights(const Path& file) {
  return file.filename() == kPickledAdapterFile ? read_pytorch(file) : read_safetensors(file);
}

// With save_embedding_layers, PEFT stores whatever wraps a table, the untrained original included. This
// leaves the one that is used, under whole_module_key().
void unwrap_table(const std::string& module, Adapter& adapter) {
  const std::string path = std::string(kKeyPrefix) + module;
  for (const auto& [key, tensor] : adapter.tensors) {
    if (key.starts_with(path + ".lora_"))
      fail("{}: the adapter has a LoRA on {}, which Temper does not support; merge it with PEFT",
           adapter.source, module);
  }
  for (const char* wrapped :
       {".modules_to_save.default", ".modules_to_save", ".token_adapter.base_layer", ".original_module"}) {
    if (auto entry = adapter.tensors.extract(path + wrapped + ".weight"))
      adapter.tensors.emplace(whole_module_key(module), std::move(entry.mapped()));
  }
  if (auto entry = adapter.tensors.extract(token_rows_key(module) + ".default"))
    adapter.tensors.emplace(token_rows_key(module), std::move(entry.mapped()));
  if (adapter.tensors.contains(whole_module_key(module)) && adapter.whole_modules.insert(module).second)
    adapter.frozen_modules.insert(module);
}

// Returns whether the keys have a multimodal model's longer paths.
bool read_adapter_tensors(const Path& folder, Adapter& adapter) {
  adapter.source = adapter_weights_in(folder);
  bool has_long_paths = false;
  for (auto& [key, tensor] : read_adapter_weights(adapter.source)) {
    has_long_paths |= short_path(key) != key;
    if (!adapter.tensors.emplace(short_path(key), std::move(tensor)).second)
      fail("{}: the tensor {} is there under two names", adapter.source, to_text(key));
  }
  for (const char* module : {kEmbeddingModule, kHeadModule}) unwrap_table(module, adapter);
  return has_long_paths;
}

void read_expert_settings(const JsonFields& fields, Adapter& adapter) {
  // Those releases gave A the experts' outputs and B their inputs, in shapes that may be the same.
  const std::string version = fields.text("peft_version", "");
  if (version.starts_with("0.17.") || version.starts_with("0.18.")) {
    fail(
        "{}: PEFT {} laid out LoRA on experts otherwise than later releases; merge the adapter with that "
        "release",
        fields.source(), version);
  }
  const Json* ranks = fields.find("rank_pattern");
  adapter.doubles_gate_up = ranks != nullptr && *ranks == Json::object({{kGateUpPattern, 2 * adapter.rank}});
  if (!adapter.doubles_gate_up) return fields.allow_only("rank_pattern", {Json::object()});
  if (fields.at("alpha_pattern") != Json::object({{kGateUpPattern, 2 * adapter.alpha}}))
    fields.reject("alpha_pattern", "twice lora_alpha for gate_up_proj, as rank_pattern has twice r");
}

Adapter settings_of(const JsonFields& fields) {
  Adapter adapter{.rank = fields.count("r", {}, kMaxRank),
                  .alpha = fields.positive("lora_alpha"),
                  .rank_stabilised = fields.flag("use_rslora", false),
                  .base_model = fields.text("base_model_name_or_path", ""),
                  .base_revision = fields.text("revision", ""),
                  .targets = items_of(fields.find("target_modules")),
                  .parameters = items_of(fields.find("target_parameters")),
                  .excluded = items_of(fields.find("exclude_modules")),
                  .layers = items_of(fields.find("layers_to_transform")),
                  .whole_modules = whole_modules_of(fields),
                  .token_rows = token_rows_of(fields),
                  .ties_whole_modules = fields.flag("ensure_weight_tying", false)};
  if (const Json* dropout = fields.find("lora_dropout"); dropout != nullptr && *dropout != 0)
    adapter.dropout = fields.positive("lora_dropout");
  if (adapter.dropout >= 1) fields.reject("lora_dropout", "below 1");
  if (!adapter.parameters.empty()) read_expert_settings(fields, adapter);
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
  const auto holds_it = [&](const std::string& layer) { return contains(module, "." + layer + "."); };
  return (targets.empty() ? target_pattern(module) : std::ranges::any_of(targets, names_it)) &&
         std::ranges::none_of(excluded, names_it) &&
         (layers.empty() || targets.contains(module) || std::ranges::any_of(layers, holds_it));
}

bool Adapter::adapts(const Module& module) const {
  return module.is_parameter ? adapts_parameter(module.weight_name())
                             : module.is_linear() && adapts(module.name);
}

bool Adapter::adapts_parameter(const std::string& name) const {
  return std::ranges::any_of(parameters,
                             [&](const std::string& target) { return names_module(target, name); });
}

int64_t Adapter::rank_of(const Module& module) const {
  return doubles_gate_up && module.is_gate_up() ? 2 * rank : rank;
}

float Adapter::scale_of(const Module& module) const {
  return rank_stabilised && rank_of(module) != rank ? scale() * std::numbers::sqrt2_v<float> : scale();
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

std::string token_rows_key(const std::string& module) {
  return fmt::format("{}{}.token_adapter.trainable_tokens_delta", kKeyPrefix, module);
}

std::optional<int64_t> vocabulary_of(const Adapter& adapter) {
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    const auto table = adapter.tensors.find(whole_module_key(module));
    if (table != adapter.tensors.end() && table->second.shape.size() == 2 && table->second.count() > 0)
      return table->second.shape[0];
  }
  return std::nullopt;
}

std::optional<int64_t> vocabulary_of_adapter(const Path& folder) {
  if (!fs::exists(folder / kAdapterConfigFile)) return std::nullopt;  // read_adapter() says so
  if (is_mlx_adapter(JsonFields(folder / kAdapterConfigFile))) return std::nullopt;
  Adapter adapter;
  read_adapter_tensors(folder, adapter);
  return vocabulary_of(adapter);
}

std::string base_of_adapter(const Path& folder) {
  const JsonFields fields(folder / kAdapterConfigFile);
  const std::string revision = fields.text("revision", "");
  const char* key = is_mlx_adapter(fields) ? "model" : "base_model_name_or_path";
  return fields.text(key, "") + (revision.empty() ? "" : "@" + revision);
}

Adapter read_adapter(const Path& folder) {
  const JsonFields fields(folder / kAdapterConfigFile);
  if (is_mlx_adapter(fields)) fail("{}: this is mlx-lm's adapter, for a language model", fields.source());
  fields.require("peft_type", "LORA");
  Adapter adapter = settings_of(fields);
  refuse_variants(fields);
  const bool has_long_paths = read_adapter_tensors(folder, adapter);
  if (const size_t count =
          std::erase_if(adapter.tensors, [](const auto& entry) { return is_for_vision(entry.first); })) {
    inform(
        "{}: text does not pass through the vision tower, so its {} tensors are left out, also of what is "
        "saved",
        adapter.source, count);
  }
  naming(adapter.source.string(), [&] { stack_expert_loras(adapter); });
  // Stored tables take the place of the base's, and so stay tied where those are.
  if (!adapter.frozen_modules.empty())
    adapter.ties_whole_modules |= adapter.frozen_modules == adapter.whole_modules;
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
  for (const std::string& name : adapter.parameters)
    config["target_parameters"].push_back(adapter.multimodal ? long_path(name) : name);
  if (adapter.doubles_gate_up) {
    config["rank_pattern"][kGateUpPattern] = 2 * adapter.rank;
    config["alpha_pattern"][kGateUpPattern] = 2 * adapter.alpha;
  }
  for (const std::string& module : adapter.whole_modules) {
    if (!adapter.frozen_modules.contains(module))
      config["modules_to_save"].push_back(module.substr(module.rfind('.') + 1));
  }
  if (adapter.ties_whole_modules && adapter.frozen_modules.empty()) config["ensure_weight_tying"] = true;
  TensorMap tensors;
  for (const auto& [key, tensor] : adapter.tensors)
    tensors[adapter.multimodal ? long_path(key) : key] = tensor;
  // Given the other class, PEFT would only warn of missing keys and change nothing. With every module of that
  // class excluded, it fails.
  if (adapter.multimodal) {
    for (Json& target : config["target_modules"]) target = long_path(target);
    config["exclude_modules"] = fmt::format(R"(.*({}).*|model\.layers\..*)", fmt::join(kOtherMedia, "|"));
  } else if (adapter.may_be_multimodal) {
    config["exclude_modules"] = fmt::format(".*(language_model|{}).*", fmt::join(kOtherMedia, "|"));
  }
  write_safetensors(folder / kAdapterWeightsFile, tensors);
  write_file(folder / kAdapterConfigFile, to_text(config, 2) + "\n");
}

}  // namespace temper
