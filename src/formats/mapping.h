#pragma once

#include <memory>
#include <string_view>

#include "base/files.h"

// What the readers of weights share.
namespace temper {

// A mapping that release_pages() recognises as a tensor's owner.
std::shared_ptr<const MappedFile> map_weights(const Path& file);

// Cloning a repository without Git LFS leaves a short text in place of each large file.
void refuse_lfs_pointer(std::string_view bytes);

}  // namespace temper
