#include "models/language/files/gguf_mix.h"

#include "quant/quantized.h"

namespace temper {
namespace {

// The first and last eighths of the layers, and every third one between them.
bool gets_more_bits(int64_t layer, int64_t layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

DType preferred_type(GgufMix mix, const DecoderConfig& config, const Module& module) {
  if (mix == GgufMix::kQ80) return DType::kQ80;
  const bool is_table = module.kind == ModuleKind::kEmbedding;
  if (module.kind == ModuleKind::kHead || (is_table && config.tied_embeddings)) return DType::kQ6K;
  if (mix == GgufMix::kQ40) return DType::kQ40;
  const std::string& name = module.gguf_name;
  const bool makes_values = name.ends_with(".attn_v") || name.ends_with(".attn_qkv");
  if (!makes_values && !name.ends_with(".ffn_down")) return DType::kQ4K;
  if (gets_more_bits(std::stoi(name.substr(name.find('.') + 1)), config.layers)) return DType::kQ6K;
  // In the 70B models these matrices are so small a part that they get a fifth bit.
  const std::string_view architecture = config.family.gguf_architecture;
  const bool largest = config.layers == 80 && (architecture == "qwen2" ||
                                               (architecture == "llama" && config.kv_heads != config.heads));
  return makes_values && largest ? DType::kQ5K : DType::kQ4K;
}

}  // namespace

DType gguf_type_for(GgufMix mix, const DecoderConfig& config, const Module& module) {
  if (module.kind == ModuleKind::kNorm) return DType::kF32;
  const DType type = preferred_type(mix, config, module);
  if (module.in % gguf_block(type).values == 0) return type;
  if (module.in % gguf_block(DType::kQ80).values != 0) return DType::kF16;
  return type == DType::kQ4K ? DType::kQ50 : DType::kQ80;  // for Q5_K it has Q5_1, which Temper lacks
}

}  // namespace temper
