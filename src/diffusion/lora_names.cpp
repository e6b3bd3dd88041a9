#include "diffusion/lora_names.h"

#include <fmt/format.h>

#include <algorithm>

namespace temper {
namespace {

std::string underscored(std::string name) {
  std::replace(name.begin(), name.end(), '.', '_');
  return name;
}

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
      continue;
    }
    const std::string path = fmt::format("single_blocks.{}.", layer - config.paired_layers);
    const auto& projections = branches[0].projections;
    std::vector<Module> first = projections[kQkv];
    first.push_back(projections[kMlpIn][0]);
    add_alias(targets, path + "linear1", first);
    add_alias(targets, path + "linear2", projections[kMlpOut]);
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

}  // namespace

std::map<std::string, LoraTarget> lora_targets(const DenoiserConfig& config) {
  Targets targets;
  for (const Module& module : all_projections(config)) add_alias(targets, module.name, {module});
  (config.is_flux() ? add_flux_aliases : add_z_image_aliases)(targets, config);
  return targets;
}

std::string LoraKey::target() const { return underscored(module); }

std::optional<LoraKey> parse_lora_key(std::string_view key) {
  for (const std::string_view prefix : {"base_model.model.", "model.diffusion_model.", "diffusion_model.",
                                        "transformer.", "lora_unet_", "lora_transformer_"}) {
    if (key.starts_with(prefix)) key.remove_prefix(prefix.size());
  }
  for (const auto& [suffix, part] :
       {std::pair<std::string_view, LoraKey::Part>{".lora_A.weight", LoraKey::kA},
        {".lora_B.weight", LoraKey::kB},
        {".lora_A.default.weight", LoraKey::kA},
        {".lora_B.default.weight", LoraKey::kB},
        {".lora_down.weight", LoraKey::kA},
        {".lora_up.weight", LoraKey::kB},
        {".lora.down.weight", LoraKey::kA},
        {".lora.up.weight", LoraKey::kB},
        {".alpha", LoraKey::kAlpha}}) {
    if (key.ends_with(suffix)) return LoraKey{std::string(key.substr(0, key.size() - suffix.size())), part};
  }
  return std::nullopt;
}

bool is_for_text_encoder(std::string_view key) {
  return key.starts_with("lora_te") || key.starts_with("text_encoder");
}

}  // namespace temper
