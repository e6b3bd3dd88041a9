#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

// chat_template_kwargs: the variables that a flag, a row or a request gives to a chat template.
namespace temper {

constexpr size_t kMaxTemplateKwargs = 64;

// An object without the keys that are null, as tables fill those in. Null gives an empty one. Throws unless
// each key can name a variable that is not Temper's own to set.
Json checked_template_kwargs(const Json& kwargs);

// TextOptions::chat_template_kwargs over `defaults`, where a null removes a default. Both are JSON text, or
// empty.
Json template_kwargs_over(std::string_view defaults, std::string_view kwargs);

}  // namespace temper
