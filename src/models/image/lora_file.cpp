#include "models/image/lora_file.h"

#include "base/error.h"

namespace temper {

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
  if (updates.empty()) fail("{}: the adapter has no tensors for LoRA", adapter.source.string());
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

}  // namespace temper
