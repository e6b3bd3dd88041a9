#include "jobs/export/gguf_export.h"

#include <cmath>

#include "base/log.h"
#include "models/language/files/gguf_limits.h"
#include "models/language/files/gguf_mix.h"
#include "models/language/files/gguf_model.h"
#include "text/files/gguf_text.h"

namespace temper {
namespace {

// Keys that start with the architecture's name.
class ModelKeys {
 public:
  explicit ModelKeys(std::string_view architecture) : architecture_(architecture) {}

  void count(const char* key, int64_t value) { set(key, static_cast<uint32_t>(value)); }
  void real(const char* key, double value) { set(key, static_cast<float>(value)); }
  void set(const char* key, GgufValue value) {
    metadata.values[architecture_ + "." + key] = std::move(value);
  }

  GgufMetadata metadata;

 private:
  std::string architecture_;
};

void add_rope_keys(const DecoderConfig& config, ModelKeys& keys) {
  const RopeConfig& rope = config.rope;
  keys.count("rope.dimension_count", config.rotated_size());
  keys.real("rope.freq_base", rope.theta);
  double magnitude = rope.magnitude;
  if (rope.yarn) {
    keys.set("rope.scaling.type", std::string("yarn"));
    keys.real("rope.scaling.factor", rope.yarn->factor);
    keys.count("rope.scaling.original_context_length", rope.yarn->original_context);
    magnitude /= 1 + 0.1 * std::log(std::max(rope.yarn->factor, 1.0));  // which llama.cpp applies by itself
  } else if (rope.long_rope) {
    keys.set("rope.scaling.type", std::string("longrope"));
    keys.count("rope.scaling.original_context_length", rope.long_rope->original_context);
  } else if (rope.linear_factor != 1) {
    keys.set("rope.scaling.type", std::string("linear"));
    keys.real("rope.scaling.factor", rope.linear_factor);
  }
  if (rope.long_rope || static_cast<float>(magnitude) != 1) keys.real("rope.scaling.attn_factor", magnitude);
}

void add_window_keys(const DecoderConfig& config, ModelKeys& keys) {
  const bool gemma3 = config.family.gguf_architecture == "gemma3";
  if (config.window == 0) {
    // Gemma 2 always has a window there, and Phi-3 is told from Phi-4 by this key.
    if (config.family.gguf_architecture == "gemma2") keys.count("attention.sliding_window", config.context);
    if (config.family.gguf_architecture == "phi3") keys.count("attention.sliding_window", 0);
    return;
  }
  keys.count("attention.sliding_window", config.window);
  if (!gguf_has_windows(config.family)) return;
  keys.count("attention.sliding_window_pattern", window_period(config).value());
  if (gemma3) keys.real("rope.freq_base_swa", config.window_rope.value_or(config.rope).theta);
}

// The divisors of the frequencies, for the scalings that GGUF keeps as tensors.
TensorMap rope_tensors(const DecoderConfig& config) {
  const RopeConfig& rope = config.rope;
  const auto vector = [](const std::vector<float>& values) {
    return HostTensor::from_floats(values, {std::ssize(values)});
  };
  if (rope.long_rope) {
    return {{"rope_factors_long.weight", vector(rope.long_rope->divisors)},
            {"rope_factors_short.weight", vector(rope.divisors)}};
  }
  if (!rope.llama3)
    return rope.divisors.empty() ? TensorMap() : TensorMap{{"rope_freqs.weight", vector(rope.divisors)}};
  std::vector<float> divisors = rope_frequencies({rope.theta}, config.rotated_size());
  const std::vector<float> scaled = rope_frequencies(rope, config.rotated_size());
  for (size_t pair = 0; pair < divisors.size(); ++pair) divisors[pair] /= scaled[pair];
  return {{"rope_freqs.weight", vector(divisors)}};
}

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
  ModelKeys keys(config.family.gguf_architecture);
  keys.metadata.values = {{"general.architecture", std::string(config.family.gguf_architecture)},
                          {"general.type", std::string("model")},
                          {"general.name", name},
                          {"general.quantization_version", uint32_t{2}}};
  keys.count("vocab_size", config.vocabulary);
  keys.count("context_length", context);
  keys.count("embedding_length", config.width);
  keys.count("feed_forward_length", config.mlp_width);
  keys.count("block_count", config.layers);
  keys.count("attention.head_count", config.heads);
  keys.count("attention.head_count_kv", config.kv_heads);
  keys.count("attention.key_length", config.head_size);
  keys.count("attention.value_length", config.head_size);
  keys.real("attention.layer_norm_rms_epsilon", config.norm_epsilon);
  if (config.attention_cap > 0) keys.real("attn_logit_softcapping", config.attention_cap);
  if (config.logit_cap > 0) keys.real("final_logit_softcapping", config.logit_cap);
  add_rope_keys(config, keys);
  add_window_keys(config, keys);
  for (const std::string& caveat : add_text_to_gguf(codec, config.vocabulary, keys.metadata))
    warn("{}", caveat);
  return std::move(keys.metadata);
}

Tokenizer tokenizer_in_llama_cpp(GgufMetadata metadata) {
  for (const char* key : {kPrependSchemeKey, kComposesKey}) metadata.values.erase(key);
  return text_from_gguf(metadata, "the exported tokenizer").tokenizer;
}

float gguf_factor(const DecoderConfig& config, const Module& module) {
  const bool last_on_queries =
      module.gguf_name.ends_with(config.family.head_norms ? ".attn_q_norm" : ".attn_q");
  return last_on_queries ? static_cast<float>(gguf_query_factor(config)) : 1;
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
      tensor.addend = module.kind == ModuleKind::kNorm && config.family.norms_add_one ? 1 : 0;
      tensor.factor = gguf_factor(config, module);
      const HostTensor done = tensor.as(wanted, model.threads());
      writer.write(module.adjacent_in_gguf ? reordered(done, config.head_size, RowOrderOf::kGguf) : done);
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
