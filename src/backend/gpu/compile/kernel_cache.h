#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

// Compiled kernels on disk, in $TEMPER_CACHE or else the user's cache folder. Entries carry a checksum, so a
// damaged one counts as absent. A cache that cannot be written costs time and one warning.
namespace temper::gpu {

Path cache_folder();

// A file name that stands for all of `parts`.
std::string cache_key(std::initializer_list<std::string_view> parts);

std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, std::string_view bytes);

}  // namespace temper::gpu
