#include "models/language/gguf/gguf_mix.h"

namespace temper {
namespace {

// The first and last eighths of the layers, and every third one between them.
bool gets_more_bits(int64_t layer, int64_t layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

DType preferred_type(DType mix, const DecoderConfig& config, const Module& module) {
  if (is_float(mix) || mix == DType::kQ80) return mix;
  const bool is_table = module.kind == ModuleKind::kEmbedding;
  if (module.kind == ModuleKind::kHead || (is_table && config.tied_embeddings)) return DType::kQ6K;
  if (block_of(mix).values == 32) return mix;  // only the K types have an _M mix
  using enum GgufLayout::Output;
  if (module.gguf.output == kOther) return mix;
  if (gets_more_bits(module.gguf.layer, config.layers)) return DType::kQ6K;
  // In the 70B models the values' matrices are so small a part that they get a fifth bit.
  const auto is_70b = config.family.gguf.is_70b;
  return module.gguf.output == kValues && is_70b != nullptr && is_70b(config) ? DType::kQ5K : mix;
}

}  // namespace

DType gguf_type_for(DType mix, const DecoderConfig& config, const Module& module) {
  if (module.kind == ModuleKind::kNorm) return DType::kF32;
  const DType type = preferred_type(mix, config, module);
  if (module.in % block_of(type).values == 0) return type;
  if (module.in % block_of(DType::kQ80).values != 0) return DType::kF16;
  return type == DType::kQ4K ? DType::kQ50 : DType::kQ80;  // for Q5_K it has Q5_1, which Temper lacks
}

}  // namespace temper
