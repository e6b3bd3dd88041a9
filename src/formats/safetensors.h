#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/files.h"
#include "quant/host_tensor.h"

namespace temper {

using TensorMap = std::map<std::string, HostTensor>;

// Maps the file into memory; each tensor's `owner` keeps the mapping alive. The types are F32, F16, BF16,
// F8_E4M3, I32, U32, I8 and U8, and any other is refused by the tensor's name.
TensorMap read_safetensors(const Path& file);

// As read_safetensors(), for small files of many makers. Tensors of F64, F8_E4M3, F8_E5M2 or of signed
// integers come as F32 copies.
TensorMap read_safetensors_as_numbers(const Path& file);

// The text under `key` in a file's metadata, or nothing.
std::string read_safetensors_note(const Path& file, const std::string& key);

// Gives back the memory that reading a tensor of read_safetensors() took. The tensor stays valid, and is
// paged in again if it is read. Any other tensor is left alone.
void release_pages(const HostTensor& tensor);

// Writes atomically. `format` goes into the metadata, where Transformers and PEFT expect "pt".
void write_safetensors(const Path& file, const TensorMap& tensors, std::string_view format = "pt");

using OrderedTensors = std::vector<std::pair<std::string, HostTensor>>;

// All that a safetensors file has before the bytes of these tensors, whose data is not looked at.
std::string safetensors_header(const OrderedTensors& tensors, std::string_view format = "pt");

// For every reader of weights: a mapping that release_pages() recognises as a tensor's owner.
std::shared_ptr<const MappedFile> map_weights(const Path& file);

// Cloning a repository without Git LFS leaves a short text in place of each large file.
void refuse_lfs_pointer(std::string_view bytes);

void check_shape_size(const std::vector<int64_t>& shape, int64_t value_bytes);  // at most 2^62 bytes

}  // namespace temper
