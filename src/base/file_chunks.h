#pragma once

#include <cstdio>
#include <memory>
#include <span>
#include <string_view>

#include "base/files.h"

// Reading a file or pipe a part at a time. Every failure is an Error that names the file.
namespace temper {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

File open_to_read(const Path& path);

// The next bytes, in `buffer`. They fill it unless the stream ends.
std::string_view read_chunk(std::FILE* stream, const Path& name, std::span<char> buffer);

}  // namespace temper
