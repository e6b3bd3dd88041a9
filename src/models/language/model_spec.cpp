#include "models/language/model_spec.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "checkpoints/module_weights.h"
#include "models/lora_set.h"

namespace temper {
namespace {

// Transformers 4.52 moved the parts of a model that also sees; checkpoints have either order of prefixes.
TensorMap language_part(TensorMap tensors, const Family& family, const Path& source) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kRenamed{
      {{"language_model.", ""}, {"model.language_model.", "model."}}};
  TensorMap kept;
  int64_t left_out = 0;
  for (auto& [stored_name, tensor] : tensors) {
    std::string name = stored_name;
    const std::string_view part = std::string_view(stored_name).substr(name.starts_with("model.") ? 6 : 0);
    if (std::ranges::any_of(family.vision_prefixes, [&](auto prefix) { return part.starts_with(prefix); })) {
      ++left_out;
      continue;
    }
    for (const auto& [from, to] : kRenamed) {
      if (name.starts_with(from)) name.replace(0, from.size(), to);
    }
    if (!kept.emplace(name, std::move(tensor)).second)
      fail("{}: the tensor {:?} is there under two names", source, name);
  }
  if (left_out > 0)
    inform("{}: only the language model is used; the {} tensors for other media are left out", source,
           left_out);
  return kept;
}

}  // namespace

Adapter new_adapter(const DecoderConfig& config, int64_t rank, double alpha, uint64_t seed,
                    const std::set<std::string>& targets) {
  Adapter adapter = new_adapter(target_modules(all_modules(config), targets), rank, alpha, seed);
  adapter.targets = targets;
  return adapter;
}

ModelSpec stored_spec(DecoderConfig config, TensorMap tensors, const Path& source) {
  if (config.multimodal) tensors = language_part(std::move(tensors), config.family, source);
  const auto embedding = tensors.find("model.embed_tokens.weight");
  const auto head = tensors.find("lm_head.weight");
  if (config.tied_embeddings && embedding != tensors.end() && head != tensors.end()) {
    config.tied_embeddings = are_equal(embedding->second, head->second);
    if (config.tied_embeddings) {
      release_pages(head->second);
      tensors.erase(head);
    } else {
      warn("the configuration ties the head to the embeddings, but lm_head.weight differs; using it");
    }
  }
  if (const auto is_unused = config.family.is_unused)
    std::erase_if(tensors, [&](const auto& entry) { return is_unused(config, entry.first); });
  const std::vector<Module> modules = all_modules(config);
  const bool are_mapped = !has_repacked_weights(tensors) && !has_copied_experts(tensors, modules);
  return {config, checkpoint_weights(std::move(tensors), modules, source), std::nullopt, are_mapped};
}

std::optional<DType> stored_quantization(const ModelSpec& model) {
  for (const Module& module : all_modules(model.config)) {
    if (!module.is_quantizable()) continue;
    const DType type = model.weights->type_of(stored_parts(*model.weights, module).front().weight_name());
    if (is_quantized(type)) return type;
  }
  return std::nullopt;
}

}  // namespace temper
