#include "jobs/export/writers.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "checkpoints/adapter_layout.h"
#include "checkpoints/module_weights.h"
#include "models/language/gguf/gguf_model.h"
#include "models/language/gguf/gguf_writing.h"
#include "text/files/gguf_text.h"

namespace temper {
namespace {

// By module. Experts that are stored as MXFP4 and left as they are would only grow or lose in another type.
std::map<std::string, DType> weight_types(const MergedModel& model, const ExportType& wanted) {
  std::map<std::string, DType> types;
  std::map<std::string_view, int> stand_ins;
  for (const Module& module : all_modules(model.config())) {
    const bool stays =
        module.experts > 0 && is_quantized(wanted.type) && model.unchanged_type(module) == DType::kMxfp4;
    const DType type = types[module.name] =
        stays ? DType::kMxfp4 : gguf_type_for(wanted.type, model.config(), module);
    if (!stays && type != DType::kF32 && module.in % block_of(wanted.type).values != 0)
      ++stand_ins[name_of(type)];
  }
  for (const auto& [type, count] : stand_ins)
    inform("{} matrices are {}, as their rows are not whole blocks of {}", count, type, name_of(wanted.type));
  return types;
}

// A module's tensor as part number `part` of `parts` has it, but for the order of RoPE's pairs. The tensor
// has the module's rows if `has_rows`, and its columns if `has_columns`.
MergedTensor for_gguf(MergedTensor tensor, const Module& module, size_t part, size_t parts,
                      bool has_rows = true, bool has_columns = true) {
  const std::vector<int64_t> shape = module.shape();
  if (has_rows) tensor.factor = module.gguf.factor;
  if (has_rows && parts > 1) tensor.rows = module.rows_of_half(static_cast<int64_t>(part));
  if (module.gguf.in_use) return tensor;
  if (has_rows && parts == 1) tensor.rows = module.gguf.rows.sources(shape.front(), true);
  if (has_columns) tensor.columns = module.gguf.cols.sources(shape.back(), true);
  return tensor;
}

void write_module(GgufWriter& writer, MergedModel& model, const Module& module, DType type) {
  MergedTensor weight = model.weight(module), bias = module.has_bias ? model.bias(module) : MergedTensor();
  weight.addend = module.offset;
  if (module.gguf.negative_exponential) {
    std::vector<float> values = weight.base.to_floats();
    for (float& value : values) value = -std::exp(value);
    weight.base = HostTensor::from_floats(std::move(values), weight.base.shape);
  }
  if (module.has_bias && module.experts > 0) bias.base.shape = {module.all_rows(), 1};
  const std::vector<Module> parts = gguf_parts_of(model.config(), module);
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto put = [&](const MergedTensor& tensor, DType wanted, const std::vector<int64_t>& shape) {
      const HostTensor done = for_gguf(tensor, module, i, parts.size()).as(wanted, model.threads());
      HostTensor ordered = reordered(done, module.gguf.adjacent_head_size, RowOrderOf::kGguf);
      ordered.shape = shape;
      writer.write(ordered);
      release_pages(done);
    };
    put(weight, type, parts[i].gguf_shape());
    if (module.has_bias) put(bias, DType::kF32, parts[i].bias_shape());
  }
}

constexpr const char* kAlphaKey = "adapter.lora.alpha";

std::string gguf_lora_name(const Module& module, char matrix) {
  return fmt::format("{}.weight.lora_{}", module.gguf_name, matrix);
}

std::vector<int64_t> gguf_lora_shape(const Module& module, int64_t rank, char matrix) {
  std::vector<int64_t> shape = module.shape();
  *(shape.end() - (matrix == 'a' ? 2 : 1)) = rank;
  return shape;
}

// llama.cpp's scale is alpha over each matrix's own rank, and a file has one alpha. B takes the difference.
float factor_of_b(const Adapter& adapter, const Module& module) {
  return adapter.scale_of(module) / adapter.scale() * static_cast<float>(adapter.rank_of(module)) /
         static_cast<float>(adapter.rank);
}

}  // namespace

int64_t stated_gguf_context(const DecoderConfig& config, std::optional<int64_t> wanted,
                            std::optional<int64_t> longest_row) {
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
  const std::map<std::string, DType> types = weight_types(model, type);
  const TensorMap rope = rope_tensors(config);
  std::vector<GgufTensorInfo> tensors;
  for (const auto& [name, tensor] : rope) tensors.push_back({name, tensor.type, tensor.shape});
  for (const Module& module : modules) {
    for (const Module& part : gguf_parts_of(config, module)) {
      tensors.push_back({part.gguf_weight_name(), types.at(module.name), part.gguf_shape()});
      if (part.has_bias) tensors.push_back({part.gguf_name + ".bias", DType::kF32, part.bias_shape()});
    }
  }

  metadata.values["general.file_type"] = traits_of(type.type).gguf_file.id;
  GgufWriter writer(file, metadata, tensors);
  for (const auto& [name, tensor] : rope) writer.write(tensor);
  for (size_t i = 0; i < modules.size(); ++i) {
    write_module(writer, model, modules[i], types.at(modules[i].name));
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
    if (module.kind == ModuleKind::kAuxiliary && (module.out == 1 || !module.gguf_name.starts_with("blk.")))
      fail("the adapter has a LoRA on {}, which llama.cpp would not apply; use --format gguf", module.name);
    for (const Module& part : gguf_parts_of(config, module)) {
      for (const char matrix : {'a', 'b'})
        tensors.push_back(
            {gguf_lora_name(part, matrix), type, gguf_lora_shape(part, adapter.rank_of(module), matrix)});
    }
  }
  // llama.cpp's scale is always alpha / rank, so rsLoRA's goes into alpha.
  const GgufMetadata metadata{{{"general.architecture", std::string(config.family.gguf.name)},
                               {"general.type", std::string("adapter")},
                               {"adapter.type", std::string("lora")},
                               {kAlphaKey, adapter.scale() * static_cast<float>(adapter.rank)}}};
  GgufWriter writer(file, metadata, tensors);
  for (const Module& module : modules) {
    const LoraPair& pair = pairs.at(module.name);
    const std::vector<Module> parts = gguf_parts_of(config, module);
    for (size_t i = 0; i < parts.size(); ++i) {
      HostTensor a =
          for_gguf({adapter_key(module.name, 'A'), pair.a}, module, i, parts.size(), false, true).as(type, 1);
      MergedTensor scaled =
          for_gguf({adapter_key(module.name, 'B'), pair.b}, module, i, parts.size(), true, false);
      scaled.factor *= factor_of_b(adapter, module);
      HostTensor b = reordered(scaled.as(type, 1), module.gguf.adjacent_head_size, RowOrderOf::kGguf);
      a.shape = gguf_lora_shape(parts[i], adapter.rank_of(module), 'a');
      b.shape = gguf_lora_shape(parts[i], adapter.rank_of(module), 'b');
      writer.write(a);
      writer.write(b);
    }
  }
  writer.commit();
}

Adapter read_gguf_adapter(const Path& file, const Adapter& like, DecoderConfig config) {
  const GgufFile gguf = read_gguf(file);
  Adapter adapter{.rank = like.rank,
                  .alpha = gguf.metadata.at<float>(kAlphaKey),
                  .doubles_gate_up = like.doubles_gate_up,
                  .source = file};
  config.in_gguf_order = true;
  const std::vector<Module> modules = all_modules(config);
  for (const Module& module : modules) {
    const std::vector<Module> parts = gguf_parts_of(config, module);
    const auto a = gguf.tensors.find(gguf_lora_name(parts.front(), 'a'));
    if (a == gguf.tensors.end()) continue;
    const auto b_of = [&](const Module& part) { return gguf.tensors.at(gguf_lora_name(part, 'b')); };
    HostTensor b = parts.size() == 1 ? b_of(module) : joined_halves(module, b_of(parts[0]), b_of(parts[1]));
    b.shape = {module.all_rows(), b.shape.back()};
    const float factor = 1 / (module.gguf.factor * factor_of_b(adapter, module));
    b = MergedTensor{.name = gguf_lora_name(module, 'b'), .base = b, .factor = factor}.as(DType::kF32, 1);
    if (module.is_parameter) adapter.parameters.insert(module.weight_name());
    adapter.tensors[adapter_key(module.name, 'A')] = {
        a->second.type, {a->second.rows(), module.in}, a->second.data, a->second.owner};
    adapter.tensors[adapter_key(module.name, 'B')] =
        reordered(b, module.gguf.adjacent_head_size, RowOrderOf::kHuggingFace);
  }
  return in_peft_layout(std::move(adapter), modules);
}

}  // namespace temper
