#pragma once

#include "formats/safetensors.h"

namespace temper {

// Reads a dictionary of tensors that torch.save wrote as a zip archive. As with read_safetensors(), the
// tensors lie in the mapped file, and release_pages() works on them. Only one that is not contiguous is
// copied.
TensorMap read_pytorch(const Path& file);

// read_pytorch() for bytes in memory, which `owner` keeps alive.
TensorMap parse_pytorch(std::string_view archive, const std::shared_ptr<const void>& owner);

}  // namespace temper
