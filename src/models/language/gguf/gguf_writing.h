#pragma once

#include "formats/gguf/gguf.h"
#include "models/language/decoder_config.h"

// How a GGUF file states a decoder's configuration, and the types of its tensors.
namespace temper {

// `context` is the length that the file states.
void add_model_keys(const DecoderConfig& config, int64_t context, GgufMetadata& metadata);

// The divisors of RoPE's frequencies, for the scalings that GGUF keeps as tensors.
TensorMap rope_tensors(const DecoderConfig& config);

// The type that llama-quantize gives this module's weight in a file that is mostly of the type `mix`: F32 for
// a norm, more bits where errors cost most, and a type with smaller blocks, or at last F16, where the width
// calls for it. Biases are always F32.
DType gguf_type_for(DType mix, const DecoderConfig& config, const Module& module);

// The same for each weight, by its name in Hugging Face's checkpoints.
std::map<std::string, DType> gguf_types_for(DType mix, const DecoderConfig& config);

}  // namespace temper
