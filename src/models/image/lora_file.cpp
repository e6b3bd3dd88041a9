#include "models/image/lora_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/safetensors.h"
#include "models/image/denoiser_block.h"
#include "quant/host_tensor.h"

namespace temper {
namespace {

struct LoraKey {
  enum Part { kA, kB, kAlpha };
  enum Model { kTransformer, kClip, kOtherEncoder };

  Model model = kTransformer;
  std::string module;  // without any prefix; CLIP's start at "encoder"
  // Empty for a tensor that is no part of a plain LoRA, whose ending stays in `module`.
  std::optional<Part> part;
};

// The endings of the keys of A and B. One that ends another comes after it.
constexpr std::array<std::array<std::string_view, 2>, 8> kMatrixEndings{
    {{".lora_A.weight", ".lora_B.weight"},
     {".lora_A.default.weight", ".lora_B.default.weight"},
     {".lora_A", ".lora_B"},
     {".lora_down.weight", ".lora_up.weight"},
     {".lora.down.weight", ".lora.up.weight"},
     {".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"},
     {"_lora.down.weight", "_lora.up.weight"},
     {".down.weight", ".up.weight"}}};

// Takes off the first of these that the key has, if any.
bool remove_a_prefix(std::string_view& key, std::initializer_list<std::string_view> prefixes) {
  for (const std::string_view prefix : prefixes) {
    if (!key.starts_with(prefix)) continue;
    key.remove_prefix(prefix.size());
    return true;
  }
  return false;
}

LoraKey::Model remove_model(std::string_view& key) {
  remove_a_prefix(key, {"base_model.model."});
  const bool first_encoder =
      remove_a_prefix(key, {"lora_te1_", "lora_te_", "text_encoder.", "text_encoders.clip_l.transformer."});
  if (first_encoder &&
      (remove_a_prefix(key, {"text_model.", "text_model_"}) || key.starts_with("encoder.layers.") ||
       key.starts_with("encoder_layers_") || key.starts_with("text_projection")))
    return LoraKey::kClip;
  if (first_encoder || key.starts_with("lora_te") || key.starts_with("text_encoder"))
    return LoraKey::kOtherEncoder;
  while (
      remove_a_prefix(key, {"base_model.model.", "model.diffusion_model.", "diffusion_model.", "transformer.",
                            "unet.", "lora_unet_", "lora_transformer_", "lycoris_", "_"})) {
  }
  return LoraKey::kTransformer;
}

// By diffusers' names and by those of the models' own releases.
LoraTargets lora_targets(const DenoiserConfig& config) {
  LoraTargets targets = config.family->make_ends(config)->aliases();
  for (const auto& block : blocks_of(layers_of(config)))
    targets.merge(LoraTargets(dynamic_cast<const DenoiserBlock&>(*block).aliases()));
  for (const Module& module : all_projections(config))
    targets[underscored(module.name)] = {.modules = {module}, .is_alias = false};
  return targets;
}

LoraKey parse_lora_key(std::string_view key) {
  const LoraKey::Model model = remove_model(key);
  const auto without = [&](std::string_view ending) {
    return std::string(key.substr(0, key.size() - ending.size()));
  };
  if (key.ends_with(".alpha")) return {model, without(".alpha"), LoraKey::kAlpha};
  for (const auto& endings : kMatrixEndings) {
    for (const LoraKey::Part part : {LoraKey::kA, LoraKey::kB}) {
      if (key.ends_with(endings[part])) return {model, without(endings[part]), part};
    }
  }
  return {model, std::string(key), std::nullopt};
}

// What a tensor that is no part of a plain LoRA belongs to, as the end of a sentence that starts with its
// name.
std::string_view why_not_lora(std::string_view key) {
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](std::string_view part) { return contains(key, part); });
  };
  if (has({"dora_scale", "lora_magnitude_vector"})) return "belongs to a DoRA";
  if (has({".hada_"})) return "belongs to a LoHa";
  if (has({".lokr_"})) return "belongs to a LoKr";
  if (has({".oft_", ".boft_"})) return "belongs to an OFT";
  if (has({".lora_mid"})) return "belongs to a LoCon with a Tucker core";
  if (has({"scale_weight", "weight_scale", "scaled_fp8"})) return "scales quantised values";
  if (has({".diff_b", ".b_norm", ".bias"})) return "changes a bias";
  if (has({".diff", ".w_norm", ".set_weight", "_norm.scale"})) return "changes a whole weight";
  if (has({".reshape_weight"})) return "widens a layer, as for a control model";
  return "is no matrix A or B and no alpha";
}

// PEFT's settings, which diffusers may save in a file's header.
class SavedSettings {
 public:
  // `prefix` is the pipeline's part, such as "transformer.".
  SavedSettings(const Path& file, std::string_view prefix) : source_(file.string()) {
    const std::string text = read_safetensors_note(file, "lora_adapter_metadata");
    if (text.empty()) return;
    const Json all = parse_json(text, source_);
    for (const auto& [key, value] : all.items())
      settings_[key.starts_with(prefix) ? key.substr(prefix.size()) : key] = value;
  }

  double scale_of(const std::string& module, int64_t rank) const {
    const JsonFields fields(settings_, source_);
    const auto r = static_cast<double>(rank);
    double alpha = fields.positive("lora_alpha", r);
    if (const auto pattern = fields.object("alpha_pattern")) {
      for (const auto& [name, value] : settings_.at("alpha_pattern").items()) {
        if (name.find_first_of("*+[(|^$\\") != std::string::npos)
          fields.reject("alpha_pattern", "by modules' names");
        if (!names_module(name, module)) continue;
        alpha = pattern->positive(name.c_str());
        break;
      }
    }
    return alpha / (fields.flag("use_rslora", false) ? std::sqrt(r) : r);
  }

 private:
  std::string source_;
  Json settings_ = Json::object();
};

bool is_all_zero(const HostTensor& tensor) {
  return is_float(tensor.type) &&
         std::ranges::all_of(tensor.to_floats(), [](float value) { return value == 0; });
}

struct StoredUpdate {
  std::string module;
  std::array<std::optional<HostTensor>, 3> parts;  // by LoraKey::Part

  bool has_matrices() const { return parts[LoraKey::kA] || parts[LoraKey::kB]; }
  // An untrained LoRA's B is zero.
  bool has_effect() const {
    return has_matrices() && !(parts[LoraKey::kB] && is_all_zero(parts[LoraKey::kB].value()));
  }
};

using StoredUpdates = std::map<std::string, StoredUpdate>;  // by underscored(module)

// A stored update as floats [rank, in] and [out, rank], with its scale.
LoraUpdate checked_update(const StoredUpdate& update, const SavedSettings& settings) {
  const auto& [a, b, alpha] = update.parts;
  const std::string name = to_text(update.module);
  if (!a || !b) fail("{} lacks its {} matrix", name, a ? "B (up)" : "A (down)");
  if (a->shape.size() != 2 || b->shape.size() != 2 || a->count() == 0 || a->shape[0] != b->shape[1] ||
      !is_float(a->type) || !is_float(b->type)) {
    fail("{} has matrices {}{} and {}{}, but a LoRA's are floats of [rank, in] and [out, rank]", name,
         name_of(a->type), a->shape, name_of(b->type), b->shape);
  }
  if (alpha && (alpha->count() != 1 || !is_float(alpha->type)))
    fail("{} has an alpha that is not one number", name);
  const int64_t rank = a->shape[0];
  const auto scale = static_cast<float>(alpha ? alpha->to_floats()[0] / static_cast<double>(rank)
                                              : settings.scale_of(update.module, rank));
  if (!std::isfinite(scale) || !all_finite(a->to_floats()) || !all_finite(b->to_floats()))
    fail("{} has values that are not finite", name);
  return {{*a, *b}, scale};
}

// Gives each module of a fused matrix its rows of B.
void add_parts(const std::string& name, const LoraUpdate& update, const LoraTarget& target,
               LoraUpdates& updates) {
  const auto& [a, whole] = update.pair;
  int64_t out = 0;
  for (const Module& module : target.modules) out += module.out;
  const int64_t rank = a.shape[0];
  if (a.shape[1] != target.modules[0].in || whole.shape[0] != out) {
    fail("{} has matrices {} and {}, but this model calls for [rank, {}] and [{}, rank]", to_text(name),
         a.shape, whole.shape, target.modules[0].in, out);
  }
  std::vector<float> b = whole.to_floats();
  if (target.swaps_halves) std::rotate(b.begin(), b.begin() + std::ssize(b) / 2, b.end());
  auto rows = b.begin();
  for (const Module& module : target.modules) {
    const HostTensor part = HostTensor::from_floats({rows, rows + module.out * rank}, {module.out, rank});
    updates.insert({module.name, {{a, part}, update.scale}});
    rows += module.out * rank;
  }
}

class LoraReader {
 public:
  LoraReader(const Path& file, const DenoiserConfig& config, const TextLoras& text)
      : file_(file),
        config_(config),
        text_(text),
        tensors_(read_safetensors_as_numbers(file)),
        settings_(file, "transformer."),
        clip_settings_(file, "text_encoder."),
        targets_(lora_targets(config)) {}

  LoraUpdates read() {
    for (const auto& [name, tensor] : tensors_) add(name, tensor);
    const bool has_clip = read_text_encoders();
    drop_repeated_aliases();
    LoraUpdates updates;
    for (const auto& [name, stored] : stored_[LoraKey::kTransformer])
      add_parts(stored.module, checked_update(stored, settings_), target_of(stored), updates);
    if (updates.empty() && !has_clip) fail("it has no LoRA tensors for the image transformer");
    return updates;
  }

 private:
  void add(const std::string& name, const HostTensor& tensor) {
    const auto [model, module, part] = parse_lora_key(name);
    if (model != LoraKey::kTransformer && text_.skip) return;
    if (model == LoraKey::kClip && module.starts_with("text_projection")) return;  // FLUX.1 does not use it
    if (!part) {
      // ComfyUI's extracted LoRAs have these differences for every bias and norm, changed or not.
      if ((name.ends_with(".diff") || name.ends_with(".diff_b")) && is_all_zero(tensor)) return;
      fail("the tensor {} {}, and Temper applies only plain LoRAs", to_text(name), why_not_lora(name));
    }
    StoredUpdate& update = stored_.at(model)[underscored(module)];
    update.module = module;
    const std::optional<HostTensor> before = std::exchange(update.parts.at(*part), tensor);
    if (before && !are_equal(*before, tensor))
      fail("the tensor {} is there under two names, with different values", to_text(name));
  }

  // Returns whether any update was taken.
  bool read_text_encoders() const {
    bool taken = false;
    for (const LoraKey::Model model : {LoraKey::kClip, LoraKey::kOtherEncoder}) {
      for (const auto& [name, stored] : stored_.at(model)) {
        if (!stored.has_effect()) continue;
        if (model != LoraKey::kClip || text_.clip == nullptr || !config_.family->has_clip) {
          fail(
              "it also adapts a text encoder ({}), and Temper does that only for FLUX.1's CLIP in `temper "
              "image`; "
              "--skip-text-lora uses the rest",
              to_text(stored.module));
        }
        text_.clip->insert({name, checked_update(stored, clip_settings_)});
        taken = true;
      }
    }
    return taken;
  }

  const LoraTarget& target_of(const StoredUpdate& stored) const {
    const auto target = targets_.find(underscored(stored.module));
    if (target == targets_.end()) {
      fail("{} has no module {}: the LoRA may be for another model", config_.family->name,
           to_text(stored.module));
    }
    return target->second;
  }

  // Some trainers save an update both fused, under its original name, and split, under diffusers' names. The
  // latter count, as in diffusers, which also lets one module's alpha stand under either name.
  void drop_repeated_aliases() {
    StoredUpdates& all = stored_[LoraKey::kTransformer];
    int64_t dropped = 0;
    for (auto each = all.begin(); each != all.end();) {
      const LoraTarget& target = target_of(each->second);
      const bool repeated = target.is_alias && std::ranges::any_of(target.modules, [&](const Module& module) {
                              const auto own = all.find(underscored(module.name));
                              return own != all.end() && own->second.has_matrices();
                            });
      if (const auto own = all.find(underscored(target.modules[0].name));
          target.is_alias && target.modules.size() == 1 && own != all.end()) {
        auto& kept = (repeated ? own : each)->second.parts[LoraKey::kAlpha];
        if (!kept) kept = (repeated ? each : own)->second.parts[LoraKey::kAlpha];
        if (!repeated) all.erase(own);
      }
      dropped += repeated && each->second.has_matrices() ? 1 : 0;
      each = repeated ? all.erase(each) : std::next(each);
    }
    if (dropped > 0)
      inform("{}: {} of its updates are also there under diffusers' names, and are applied once", file_,
             dropped);
  }

  const Path& file_;
  const DenoiserConfig& config_;
  const TextLoras& text_;
  TensorMap tensors_;
  SavedSettings settings_, clip_settings_;
  LoraTargets targets_;
  std::array<StoredUpdates, 3> stored_;  // by LoraKey::Model
};

}  // namespace

LoraUpdates updates_of(const Adapter& adapter, const DenoiserConfig& config) {
  const auto tensors = stored_weights(adapter.tensors, adapter.source);
  LoraUpdates updates;
  for (const Module& module : all_projections(config)) {
    if (!adapter.adapts(module.name)) continue;
    updates.insert({module.name,
                    {{tensors->take(adapter_key(module.name, 'A'), {adapter.rank, module.in}),
                      tensors->take(adapter_key(module.name, 'B'), {module.out, adapter.rank})},
                     adapter.scale()}});
  }
  tensors->finish();
  if (updates.empty()) fail("{}: the adapter has no tensors for LoRA", adapter.source);
  return updates;
}

void write_lora(const Path& file, const Adapter& adapter, const DenoiserConfig& config) {
  TensorMap tensors;
  for (const auto& [module, update] : updates_of(adapter, config)) {
    const auto add = [&, &path = module](char matrix, const HostTensor& values, float factor) {
      const std::string key = fmt::format("{}.{}.lora_{}.weight", config.family->lora_prefix, path, matrix);
      tensors[key] = MergedTensor{.name = key, .base = values, .factor = factor}.as(DType::kF16, 1);
    };
    add('A', update.pair.a, 1);
    add('B', update.pair.b, update.scale);
  }
  write_safetensors(file, tensors);
}

LoraUpdates read_lora(const Path& place, const DenoiserConfig& config, const TextLoras& text) {
  if (path_exists(place / kAdapterConfigFile)) return updates_of(read_adapter(place), config);
  const Path file = is_folder(place) ? place / kLoraFile : place;
  LoraReader reader(file, config, text);
  return naming(file.string(), [&] { return reader.read(); });
}

}  // namespace temper
