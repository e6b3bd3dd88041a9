#pragma once

#include "checkpoints/adapter.h"
#include "models/language/decoder_config.h"

// LoRA adapters as llama.cpp's --lora and Ollama's ADAPTER take them.
namespace temper {

// For an adapter without whole modules. `type` is a floating-point one.
void write_gguf_adapter(const Path& file, const Adapter& adapter, const DecoderConfig& config, DType type);

// Reads back what write_gguf_adapter() wrote.
Adapter read_gguf_adapter(const Path& file, const DecoderConfig& config);

}  // namespace temper
