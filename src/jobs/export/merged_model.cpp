#include "jobs/export/merged_model.h"

#include "base/error.h"
#include "checkpoints/adapter_layout.h"
#include "checkpoints/module_weights.h"
#include "quant/quantize.h"

namespace temper {
std::map<std::string, LoraPair> lora_pairs(const Adapter& adapter, const DecoderConfig& config) {
  const std::vector<Module> modules = all_modules(config);
  const auto tensors = stored_weights(in_model_layout(adapter, modules).tensors, adapter.source);
  std::map<std::string, LoraPair> pairs;
  for (const Module& module : modules) {
    if (!adapter.adapts(module)) continue;
    const int64_t rank = adapter.rank_of(module);
    pairs[module.name] = {tensors->take(adapter_key(module.name, 'A'),
                                        {std::max<int64_t>(module.experts, 1) * rank, module.in}),
                          tensors->take(adapter_key(module.name, 'B'), {module.all_rows(), rank})};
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

MergedTensor with_bias_rows(MergedTensor bias, std::vector<int64_t> rows) {
  if (!rows.empty()) bias.base.shape = {bias.base.count(), 1};
  bias.rows = std::move(rows);
  return bias;
}

MergedModel::MergedModel(ModelSpec model, std::optional<DType> quantize, Fidelity fidelity, int threads)
    : weights_(std::move(model.weights)),
      config_(model.config),
      quantize_(quantize),
      fidelity_(fidelity),
      threads_(threads) {
  if (!model.adapter) return;
  const Adapter& adapter = *model.adapter;
  settings_ = adapter;
  settings_.tensors.clear();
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
  const std::string name = module.weight_name();
  if (auto table = tables_.extract(module.name))
    return {.name = name, .base = std::move(table.mapped()), .stochastic = true, .fidelity = fidelity_};
  MergedTensor tensor{.name = name, .base = take_weight(*weights_, module), .fidelity = fidelity_};
  if (module.is_quantizable() && quantize_ && !is_quantized(tensor.base.type)) {
    HostTensor stored = tensor.base;
    stored.shape = {module.all_rows(), module.in};
    tensor.base = naming(name, [&] { return quantize(stored, *quantize_, threads_); });
    release_pages(stored);
  }
  if (const auto pair = pairs_.find(module.name); pair != pairs_.end()) {
    tensor.lora = pair->second;
    tensor.scale = settings_.scale_of(module);
  }
  tensor.stochastic = tensor.lora.has_value();
  return tensor;
}

MergedTensor MergedModel::bias(const Module& module) {
  return {.name = module.bias_name(), .base = take_bias(*weights_, module), .fidelity = fidelity_};
}

std::optional<DType> MergedModel::unchanged_type(const Module& module) const {
  if (pairs_.contains(module.name) || quantize_) return std::nullopt;
  return weights_->type_of(stored_parts(*weights_, module).front().weight_name());
}

}  // namespace temper
