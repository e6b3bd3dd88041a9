#pragma once

#include <map>
#include <string>

#include "base/files.h"
#include "quant/host_tensor.h"

namespace temper {

using TensorMap = std::map<std::string, HostTensor>;

// Maps the file into memory; each tensor's `owner` keeps the mapping alive. The types are F32, F16, BF16,
// I32, I8 and U8, and any other is refused by the tensor's name.
TensorMap read_safetensors(const Path& file);

// The text under `key` in a file's metadata, or nothing.
std::string read_safetensors_note(const Path& file, const std::string& key);

// Gives back the memory that reading a tensor of read_safetensors() took. The tensor stays valid, and is
// paged in again if it is read. Any other tensor is left alone.
void release_pages(const HostTensor& tensor);

// Writes atomically, with the metadata {"format": "pt"} that Transformers and PEFT expect.
void write_safetensors(const Path& file, const TensorMap& tensors);

}  // namespace temper
