#pragma once

#include "formats/gguf/gguf.h"

// Ollama's own converter wrote some keys under other names, left some out and got some wrong. Ollama mends
// its files as it loads them (llama/compat in its source), and so does Temper.
namespace temper {

// Gemma 3 is the one architecture for which mend_ollama_gguf() needs the tensors' shapes.
bool is_gemma3(const GgufMetadata& metadata);

// Leaves a file of llama.cpp's converter as it is. Only the tensors' names and shapes are looked at.
void mend_ollama_gguf(GgufFile& file);

}  // namespace temper
