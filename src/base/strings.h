#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// ASCII only, whatever the locale. base/utf8.h knows Unicode's white space.
namespace temper {

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

std::string ascii_lower(std::string_view text);

// Without spaces, tabs and line endings at either end.
std::string_view trim_blanks(std::string_view text);

// The parts between separators, empty ones included: there is always one more than there are separators.
std::vector<std::string_view> split(std::string_view text, char separator);

// Nothing unless all of `digits` is a number from 0 to 2^63 - 1.
std::optional<int64_t> parse_count(std::string_view digits, int base = 10);

// Empty if `text` is not base64.
std::string from_base64(std::string_view text);

}  // namespace temper
