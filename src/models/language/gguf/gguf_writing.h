#pragma once

#include "formats/gguf/gguf.h"
#include "models/language/decoder_config.h"

// How a GGUF file states a decoder's configuration.
namespace temper {

// `context` is the length that the file states.
void add_model_keys(const DecoderConfig& config, int64_t context, GgufMetadata& metadata);

// The divisors of RoPE's frequencies, for the scalings that GGUF keeps as tensors.
TensorMap rope_tensors(const DecoderConfig& config);

}  // namespace temper
