#pragma once

#include <optional>
#include <string>

#include "models/language/decoder_config.h"

// llama.cpp fixes in its code much that config.json states, so a GGUF file cannot describe every decoder.
namespace temper {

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
