#pragma once

#include "models/language/tensor_names.h"
#include "quant/dtype.h"

namespace temper {

// llama-quantize's names for a whole file, whose tensors are not all of one type.
enum class GgufMix { kQ80, kQ40, kQ4KM };

// The type that llama-quantize gives this module's weight: F32 for a norm, more bits where errors cost most,
// and a type with smaller blocks, or at last F16, where the width calls for it. Biases are always F32.
DType gguf_type_for(GgufMix mix, const DecoderConfig& config, const Module& module);

}  // namespace temper
