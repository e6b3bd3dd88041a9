#pragma once

#include <string>
#include <string_view>

namespace temper {

constexpr size_t kDigestLength = 32;

// XXH3-128, in hexadecimal. It tells changed bytes from unchanged ones; it is no defence against forgery.
std::string digest(std::string_view bytes);

}  // namespace temper
