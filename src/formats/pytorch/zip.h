#pragma once

#include <map>
#include <string_view>

namespace temper {

// Each entry's bytes within `archive`, by name. Entries must be stored, not compressed, and their checksums
// are not verified, since that would read them all. libzip cannot serve: it does not tell where an entry
// lies.
std::map<std::string_view, std::string_view> stored_zip_entries(std::string_view archive);

}  // namespace temper
