#pragma once

#include "models/language/decoder_config.h"
#include "quant/dtype.h"

namespace temper {

// The type that llama-quantize gives this module's weight in a file that is mostly of the type `mix`: F32 for
// a norm, more bits where errors cost most, and a type with smaller blocks, or at last F16, where the width
// calls for it. Biases are always F32.
DType gguf_type_for(DType mix, const DecoderConfig& config, const Module& module);

}  // namespace temper
