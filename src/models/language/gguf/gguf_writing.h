#pragma once

#include <optional>
#include <string>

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

// llama.cpp fixes in its code much that config.json states, so a GGUF file cannot describe every decoder.

// Why llama.cpp would refuse this model or compute another, as a phrase. Empty if it would do neither.
std::string gguf_obstacle(const DecoderConfig& config);

// A sliding window that llama.cpp does not apply, if the context is longer.
std::optional<int64_t> window_that_gguf_lacks(const DecoderConfig& config);

// Why Ollama would compute another model where llama.cpp does not, as a phrase, or nothing.
std::string ollama_obstacle(const DecoderConfig& config);

// The period p for which exactly the layers p - 1, 2p - 1... have no window, if there is one.
std::optional<int64_t> window_period(const DecoderConfig& config);

// What queries must be multiplied by for llama.cpp's scale of the attention scores to give the model's.
float gguf_query_factor(const DecoderConfig& config);

}  // namespace temper
