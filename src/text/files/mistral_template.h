#pragma once

#include <optional>

#include "text/chat/text_options.h"

namespace temper {

// The chat format that mistral-common gives a tekken.json of this version, if it is 7, 11 or 13. Models of
// other versions are published with a template.
std::optional<TemplateSource> mistral_chat_template(int version);

}  // namespace temper
