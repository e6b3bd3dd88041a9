#include "jobs/export/merged_model.h"

#include "base/error.h"
#include "quant/quantize.h"

namespace temper {
std::map<std::string, LoraPair> lora_pairs(const Adapter& adapter, const DecoderConfig& config) {
  const auto tensors = stored_weights(adapter.tensors, adapter.source);
  std::map<std::string, LoraPair> pairs;
  for (const Module& module : all_modules(config)) {
    if (module.kind != ModuleKind::kProjection || !adapter.adapts(module.name)) continue;
    pairs[module.name] = {tensors->take(adapter_key(module.name, 'A'), {adapter.rank, module.in}),
                          tensors->take(adapter_key(module.name, 'B'), {module.out, adapter.rank})};
  }
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    // PEFT stores a tied matrix under both keys, or under the first alone.
    const bool shared =
        module == std::string_view(kHeadModule) && adapter.ties_whole_modules && config.tied_embeddings;
    if (shared ? adapter.tensors.contains(whole_module_key(module)) : adapter.whole_modules.contains(module))
      tensors->take(whole_module_key(module), {config.vocabulary, config.width});
  }
  tensors->finish();
  if (pairs.empty()) fail("{}: the adapter has no tensors for LoRA", adapter.source);
  return pairs;
}

MergedModel::MergedModel(ModelSpec model, std::optional<DType> quantize, Fidelity fidelity, int threads)
    : weights_(std::move(model.weights)),
      config_(model.config),
      quantize_(quantize),
      fidelity_(fidelity),
      threads_(threads) {
  if (!model.adapter) return;
  const Adapter& adapter = *model.adapter;
  scale_ = adapter.scale();
  pairs_ = lora_pairs(adapter, config_);
  for (const char* module : {kEmbeddingModule, kHeadModule}) {
    if (const auto own = adapter.tensors.find(whole_module_key(module)); own != adapter.tensors.end())
      tables_[module] = own->second;
  }
  adapted_tensors_ = std::ssize(pairs_) + std::ssize(tables_);
  if (tables_.empty()) return;
  if (config_.tied_embeddings && adapter.ties_whole_modules && tables_.contains(kEmbeddingModule))
    tables_.emplace(kHeadModule, tables_.at(kEmbeddingModule));

  const auto stored = [&](const char* module) {
    return weights_->take(module + std::string(".weight"), {config_.vocabulary, config_.width});
  };
  const HostTensor embedding = stored(kEmbeddingModule);
  tables_.emplace(kEmbeddingModule, embedding);
  tables_.emplace(kHeadModule, config_.tied_embeddings ? embedding : stored(kHeadModule));
  if (config_.tied_embeddings && !are_equal(tables_.at(kEmbeddingModule), tables_.at(kHeadModule)))
    config_.tied_embeddings = false;
}

MergedTensor MergedModel::weight(const Module& module) {
  const std::string name = module.name + ".weight";
  if (auto table = tables_.extract(module.name))
    return {.name = name, .base = std::move(table.mapped()), .stochastic = true, .fidelity = fidelity_};
  MergedTensor tensor{
      .name = name, .base = weights_->take(name, module.shape()), .scale = scale_, .fidelity = fidelity_};
  if (module.kind == ModuleKind::kProjection && quantize_ && !is_quantized(tensor.base.type)) {
    const HostTensor stored = tensor.base;
    tensor.base = naming(name, [&] { return quantize(stored, *quantize_, threads_); });
    release_pages(stored);
  }
  if (const auto pair = pairs_.find(module.name); pair != pairs_.end()) tensor.lora = pair->second;
  tensor.stochastic = tensor.lora.has_value();
  return tensor;
}

MergedTensor MergedModel::bias(const Module& module) {
  const std::string name = module.name + ".bias";
  return {.name = name, .base = weights_->take(name, {module.out}), .fidelity = fidelity_};
}

}  // namespace temper
