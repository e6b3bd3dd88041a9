#pragma once

#include <optional>
#include <string_view>

#include "base/json.h"

namespace temper {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";

// The variables, with their values, that turn thinking on or off in the chat template with this source. The
// object is empty if the template has no such switch.
Json thinking_variables(std::string_view source, bool on);

// An assistant's content, less its think tags and the white space around them.
struct ThinkSplit {
  std::optional<std::string_view> reasoning;  // if it starts with a think block
  std::string_view answer;
};

// The block ends at the first closing tag. Its opening tag may be missing, as a prompt may hold that; but
// then a closing tag after a space or a quotation mark is one that the answer speaks of.
ThinkSplit split_think_block(std::string_view content);

}  // namespace temper
