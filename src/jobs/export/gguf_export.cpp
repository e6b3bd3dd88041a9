#include "jobs/export/gguf_export.h"

#include "base/log.h"
#include "models/language/gguf/gguf_limits.h"
#include "models/language/gguf/gguf_mix.h"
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

}  // namespace temper
