#include "models/image/lora_names.h"

#include <algorithm>
#include <array>

#include "models/image/denoiser_block.h"

namespace temper {
namespace {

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

}  // namespace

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

std::string_view why_not_lora(std::string_view key) {
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(),
                       [&](std::string_view part) { return key.find(part) != key.npos; });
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

}  // namespace temper
