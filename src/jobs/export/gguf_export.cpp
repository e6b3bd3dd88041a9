#include "jobs/export/writers.h"

#include "base/error.h"
#include "base/log.h"
#include "models/language/gguf/gguf_model.h"
#include "models/language/gguf/gguf_writing.h"
#include "text/files/gguf_text.h"

namespace temper {
namespace {

std::vector<DType> weight_types(const DecoderConfig& config, const std::vector<Module>& modules,
                                const ExportType& wanted) {
  std::vector<DType> types;
  std::map<std::string_view, int> stand_ins;
  for (const Module& module : modules) {
    types.push_back(gguf_type_for(wanted.type, config, module));
    if (module.kind != ModuleKind::kNorm && module.in % block_of(wanted.type).values != 0)
      ++stand_ins[name_of(types.back())];
  }
  for (const auto& [type, count] : stand_ins)
    inform("{} matrices are {}, as their rows are not whole blocks of {}", count, type, name_of(wanted.type));
  return types;
}

constexpr const char* kAlphaKey = "adapter.lora.alpha";

std::string gguf_lora_name(const Module& module, char matrix) {
  return fmt::format("{}.weight.lora_{}", module.gguf_name, matrix);
}

}  // namespace

int64_t stated_gguf_context(const DecoderConfig& config, std::optional<int64_t> wanted,
                            std::optional<int64_t> longest_row) {
  if (wanted > config.context)
    fail("--context {}: the model's context is {} tokens", *wanted, config.context);
  int64_t context = wanted.value_or(config.context);
  const auto limit = [&](int64_t tokens, bool applies, std::string_view fault) {
    if (context <= tokens) return;
    if (wanted || !applies) return warn("with a context beyond {} tokens, llama.cpp {}", tokens, fault);
    inform("The file states a context of {} tokens, as with more llama.cpp {}; --context states up to {}",
           tokens, fault, config.context);
    context = tokens;
  };
  if (const auto window = window_that_gguf_lacks(config))
    limit(*window, true, "computes another model, without its sliding window");
  // No context is right for both short and long texts, so the tune's rows decide.
  if (const auto& rope = config.rope.long_rope) {
    limit(rope->original_context, longest_row && *longest_row <= rope->original_context,
          "uses LongRoPE's long factors even for short texts");
  }
  return context;
}

GgufMetadata gguf_metadata(const std::string& name, const DecoderConfig& config, const TextCodec& codec,
                           int64_t context) {
  GgufMetadata metadata{{{"general.architecture", std::string(config.family.gguf.name)},
                         {"general.type", std::string("model")},
                         {"general.name", name},
                         {"general.quantization_version", uint32_t{2}}}};
  add_model_keys(config, context, metadata);
  for (const std::string& caveat : add_text_to_gguf(codec, config.vocabulary, metadata)) warn("{}", caveat);
  return metadata;
}

Tokenizer tokenizer_in_llama_cpp(GgufMetadata metadata) {
  for (const char* key : {kPrependSchemeKey, kComposesKey}) metadata.values.erase(key);
  return text_from_gguf(metadata, "the exported tokenizer").tokenizer;
}

void write_gguf_model(const Path& file, GgufMetadata metadata, MergedModel& model, const ExportType& type,
                      const ExportProgress& progress) {
  const DecoderConfig& config = model.config();
  const std::vector<Module> modules = all_modules(config);
  const std::vector<DType> types = weight_types(config, modules, type);
  const TensorMap rope = rope_tensors(config);
  std::vector<GgufTensorInfo> tensors;
  for (const auto& [name, tensor] : rope) tensors.push_back({name, tensor.type, tensor.shape});
  for (size_t i = 0; i < modules.size(); ++i) {
    const Module& module = modules[i];
    tensors.push_back({module.gguf_name + ".weight", types[i], module.shape()});
    if (module.has_bias) tensors.push_back({module.gguf_name + ".bias", DType::kF32, {module.out}});
  }

  metadata.values["general.file_type"] = traits_of(type.type).gguf_file.id;
  GgufWriter writer(file, metadata, tensors);
  for (const auto& [name, tensor] : rope) writer.write(tensor);
  for (size_t i = 0; i < modules.size(); ++i) {
    const Module& module = modules[i];
    const auto put = [&](MergedTensor tensor, DType wanted) {
      tensor.addend = module.offset;
      tensor.factor = module.gguf.factor;
      const HostTensor done = tensor.as(wanted, model.threads());
      writer.write(reordered(done, module.gguf.adjacent_head_size, RowOrderOf::kGguf));
      release_pages(done);
    };
    put(model.weight(module), types[i]);
    if (module.has_bias) put(model.bias(module), DType::kF32);
    progress(i + 1, modules.size());
  }
  model.finish();
  writer.commit();
}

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
