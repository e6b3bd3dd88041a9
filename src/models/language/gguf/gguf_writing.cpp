#include "models/language/gguf/gguf_writing.h"

#include <algorithm>
#include <cmath>

#include "models/language/gguf/gguf_keys.h"

namespace temper {
namespace {

void add_rope_keys(const DecoderConfig& config, GgufKeys& keys) {
  const RopeConfig& rope = config.rope;
  keys.count("rope.dimension_count", config.rotated_size());
  keys.real("rope.freq_base", rope.theta);
  double magnitude = rope.magnitude;
  if (rope.yarn) {
    keys.set("rope.scaling.type", std::string("yarn"));
    keys.real("rope.scaling.factor", rope.yarn->factor);
    keys.count("rope.scaling.original_context_length", rope.yarn->original_context);
    if (config.family.gguf.any_yarn) keys.set("rope.scaling.yarn_truncate", rope.yarn->truncate);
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

void add_window_keys(const DecoderConfig& config, GgufKeys& keys) {
  const GgufArchitecture& gguf = config.family.gguf;
  if (config.window == 0) return;
  keys.count("attention.sliding_window", config.window);
  if (gguf.windows && !gguf.window_list)
    keys.count("attention.sliding_window_pattern", window_period(config).value());
  if (gguf.window_theta) keys.real("rope.freq_base_swa", config.window_rope.value_or(config.rope).theta);
}

// The first and last eighths of the layers, and every third one between them.
bool gets_more_bits(int64_t layer, int64_t layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

// Of the projection that gives attention's values.
DType values_type(DType mix, const DecoderConfig& config, int64_t layer) {
  using enum DType;
  DType type = mix;
  if (mix == kQ2K) type = config.heads >= 4 * config.kv_heads ? kQ4K : kQ3K;
  if (mix == kQ3K) type = layer < 2 ? kQ5K : kQ4K;
  if ((mix == kQ4K || mix == kQ5K) && gets_more_bits(layer, config.layers)) type = kQ6K;
  // In the 70B models these matrices are so small a part that they get a fifth bit.
  const auto is_70b = config.family.gguf.is_70b;
  return (type == kQ3K || type == kQ4K) && is_70b != nullptr && is_70b(config) ? kQ5K : type;
}

// Of the projection that gives the MLP's output.
DType mlp_output_type(DType mix, int64_t layer, int64_t layers) {
  using enum DType;
  if (mix == kQ2K) return kQ3K;
  if (mix == kQ3K) return layer < layers / 16 ? kQ5K : kQ4K;
  return (mix == kQ4K || mix == kQ5K) && gets_more_bits(layer, layers) ? kQ6K : mix;
}

DType preferred_type(DType mix, const DecoderConfig& config, const Module& module) {
  using enum DType;
  if (is_float(mix) || mix == kQ80) return mix;
  if (mix == kMxfp4) return module.gguf_name.ends_with("_exps") ? mix : kQ80;
  const bool is_table = module.kind == ModuleKind::kEmbedding;
  if (module.kind == ModuleKind::kHead || (is_table && config.tied_embeddings)) return kQ6K;
  if (module.gguf.output == GgufLayout::Output::kValues) return values_type(mix, config, module.gguf.layer);
  if (module.gguf.output == GgufLayout::Output::kMlp)
    return mlp_output_type(mix, module.gguf.layer, config.layers);
  if (!module.gguf_name.ends_with("attn_output")) return mix;
  return mix == kQ2K ? kQ3K : mix == kQ3K ? kQ4K : mix;
}

// For rows that are not whole blocks of a K type.
DType stand_in_for(DType type) {
  using enum DType;
  if (type == kQ2K || type == kQ3K) return kQ40;
  return type == kQ4K ? kQ50 : type == kQ5K ? kQ51 : kQ80;
}

}  // namespace

void add_model_keys(const DecoderConfig& config, int64_t context, GgufMetadata& metadata) {
  GgufKeys keys(metadata, config.family.gguf.name);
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
  if (const ExpertsConfig& experts = config.experts; experts.count > 0) {
    keys.count("expert_count", experts.count);
    keys.count("expert_used_count", experts.used);
    keys.count("expert_feed_forward_length", experts.width);
    if (experts.shared_width > 0) keys.count("expert_shared_feed_forward_length", experts.shared_width);
  }
  add_rope_keys(config, keys);
  add_window_keys(config, keys);
  if (config.family.gguf.write != nullptr) config.family.gguf.write(config, keys);
}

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

DType gguf_type_for(DType mix, const DecoderConfig& config, const Module& module) {
  if (module.kind == ModuleKind::kNorm || module.kind == ModuleKind::kAuxiliary) return DType::kF32;
  const DType type = preferred_type(mix, config, module);
  if (module.in % block_of(type).values == 0) return type;
  if (module.in % block_of(DType::kQ80).values != 0) return DType::kF16;
  return stand_in_for(type);
}

std::map<std::string, DType> gguf_types_for(DType mix, const DecoderConfig& config) {
  std::map<std::string, DType> types;
  for (const Module& module : all_modules(config))
    types[module.weight_name()] = gguf_type_for(mix, config, module);
  return types;
}

}  // namespace temper
