#pragma once

#include "base/json_fields.h"
#include "models/language/families.h"

namespace temper {

// Refuses a config.json that asks for more than its family's code does: by naming code of its own, or with a
// key that by its name changes the mathematics. Transformers passes over both. Other unknown keys are common,
// and harmless.
void refuse_unread_keys(const Json& json, const Family& family, const std::string& source);

}  // namespace temper
