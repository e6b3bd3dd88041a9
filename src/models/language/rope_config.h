#pragma once

#include "base/json_fields.h"
#include "models/language/decoder_config.h"

namespace temper {

// Call once the config has its sizes and windows. With `partial`, the family may rotate only part of a head.
void read_rope(const JsonFields& top, bool partial, DecoderConfig& config);

}  // namespace temper
