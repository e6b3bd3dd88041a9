#include "jobs/export/gguf_adapter.h"

#include "base/error.h"
#include "jobs/export/gguf_export.h"
#include "models/language/gguf/gguf_model.h"

namespace temper {
namespace {

constexpr const char* kAlphaKey = "adapter.lora.alpha";

std::string gguf_lora_name(const Module& module, char matrix) {
  return fmt::format("{}.weight.lora_{}", module.gguf_name, matrix);
}

}  // namespace

void write_gguf_adapter(const Path& file, const Adapter& adapter, const DecoderConfig& config, DType type) {
  TEMPER_ASSERT(adapter.whole_modules.empty());
  const std::map<std::string, LoraPair> pairs = lora_pairs(adapter, config);
  std::vector<Module> modules = all_modules(config);
  std::erase_if(modules, [&](const Module& module) { return !pairs.contains(module.name); });
  std::vector<GgufTensorInfo> tensors;
  for (const Module& module : modules) {
    tensors.push_back({gguf_lora_name(module, 'a'), type, {adapter.rank, module.in}});
    tensors.push_back({gguf_lora_name(module, 'b'), type, {module.out, adapter.rank}});
  }
  // llama.cpp's scale is always alpha / rank, so rsLoRA's goes into alpha.
  const GgufMetadata metadata{{{"general.architecture", std::string(config.family.gguf.name)},
                               {"general.type", std::string("adapter")},
                               {"adapter.type", std::string("lora")},
                               {kAlphaKey, adapter.scale() * static_cast<float>(adapter.rank)}}};
  GgufWriter writer(file, metadata, tensors);
  for (const Module& module : modules) {
    const LoraPair& pair = pairs.at(module.name);
    writer.write(MergedTensor{adapter_key(module.name, 'A'), pair.a}.as(type, 1));
    const HostTensor b =
        MergedTensor{.name = adapter_key(module.name, 'B'), .base = pair.b, .factor = module.gguf.factor}.as(
            type, 1);
    writer.write(reordered(b, module.gguf.adjacent_head_size, RowOrderOf::kGguf));
  }
  writer.commit();
}

Adapter read_gguf_adapter(const Path& file, const DecoderConfig& config) {
  const GgufFile gguf = read_gguf(file);
  Adapter adapter{.alpha = gguf.metadata.at<float>(kAlphaKey), .source = file};
  for (const Module& module : all_modules(config)) {
    const auto a = gguf.tensors.find(gguf_lora_name(module, 'a'));
    if (a == gguf.tensors.end()) continue;
    const std::string b_name = gguf_lora_name(module, 'b');
    const HostTensor b =
        MergedTensor{.name = b_name, .base = gguf.tensors.at(b_name), .factor = 1 / module.gguf.factor}.as(
            DType::kF32, 1);
    adapter.rank = a->second.shape[0];
    adapter.tensors[adapter_key(module.name, 'A')] = a->second;
    adapter.tensors[adapter_key(module.name, 'B')] =
        reordered(b, module.gguf.adjacent_head_size, RowOrderOf::kHuggingFace);
  }
  return adapter;
}

}  // namespace temper
