#include "models/image/lora_names.h"

#include <fmt/format.h>

#include <algorithm>

namespace temper {
namespace {

using Targets = std::map<std::string, LoraTarget>;

void add_alias(Targets& targets, const std::string& name, const std::vector<Module>& modules) {
  if (!modules.empty()) targets[underscored(name)] = {modules};
}

void add_flux_aliases(Targets& targets, const DenoiserConfig& config) {
  using enum BranchModules::Slot;
  for (int64_t layer = 0; layer < config.layers(); ++layer) {
    const std::vector<BranchModules> branches = branch_modules(config, layer);
    if (layer < config.paired_layers) {
      constexpr std::array kNames{"mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2"};
      for (size_t i = 0; i < kNames.size(); ++i) {
        add_alias(targets, fmt::format("double_blocks.{}.img_{}", layer, kNames[i]),
                  branches[0].projections[i]);
        add_alias(targets, fmt::format("double_blocks.{}.txt_{}", layer, kNames[i]),
                  branches[1].projections[i]);
      }
      for (const int i : {0, 1}) {  // XLabs' names
        add_alias(targets, fmt::format("double_blocks.{}.processor.qkv_lora{}", layer, i + 1),
                  branches[i].projections[kQkv]);
        add_alias(targets, fmt::format("double_blocks.{}.processor.proj_lora{}", layer, i + 1),
                  branches[i].projections[kAttentionOut]);
      }
      continue;
    }
    const std::string path = fmt::format("single_blocks.{}.", layer - config.paired_layers);
    const auto& projections = branches[0].projections;
    std::vector<Module> first = projections[kQkv];
    first.push_back(projections[kMlpIn][0]);
    add_alias(targets, path + "linear1", first);
    add_alias(targets, path + "linear2", projections[kMlpOut]);
    add_alias(targets, path + "linear1_qkv", projections[kQkv]);
    add_alias(targets, path + "processor.qkv", projections[kQkv]);
    add_alias(targets, path + "processor.proj", projections[kMlpOut]);
    add_alias(targets, path + "modulation.lin", projections[kModulation]);
  }
  constexpr std::array kEndNames{"img_in",
                                 "txt_in",
                                 "time_in.in_layer",
                                 "time_in.out_layer",
                                 "guidance_in.in_layer",
                                 "guidance_in.out_layer",
                                 "vector_in.in_layer",
                                 "vector_in.out_layer",
                                 "final_layer.adaLN_modulation.1",
                                 "final_layer.linear"};
  const EndModules ends = end_modules(config);
  for (size_t i = 0; i < kEndNames.size(); ++i) add_alias(targets, kEndNames[i], ends.projections[i]);
  targets.at(underscored(kEndNames[EndModules::kModulation])).swaps_halves =
      true;  // the shift comes first there
}

void add_z_image_aliases(Targets& targets, const DenoiserConfig& config) {
  for (int64_t layer = 0; layer < config.layers(); ++layer) {
    for (const BranchModules& branch : branch_modules(config, layer)) {
      const std::vector<Module>& qkv = branch.projections[BranchModules::kQkv];
      const std::string attention = qkv[0].name.substr(0, qkv[0].name.rfind('.'));
      add_alias(targets, attention + ".qkv", qkv);
      add_alias(targets, attention + ".out", branch.projections[BranchModules::kAttentionOut]);
    }
  }
  const EndModules ends = end_modules(config);
  add_alias(targets, "x_embedder", ends.projections[EndModules::kImage]);
  add_alias(targets, "final_layer.adaLN_modulation.1", ends.projections[EndModules::kModulation]);
  add_alias(targets, "final_layer.linear", ends.projections[EndModules::kOut]);
}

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

std::string underscored(std::string name) {
  std::replace(name.begin(), name.end(), '.', '_');
  return name;
}

std::map<std::string, LoraTarget> lora_targets(const DenoiserConfig& config) {
  Targets targets;
  (config.is_flux() ? add_flux_aliases : add_z_image_aliases)(targets, config);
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
