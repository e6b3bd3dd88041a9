#pragma once

#include "base/json_fields.h"
#include "models/language/decoder_config.h"

namespace temper {

// Fills in the rotation: `rope`, `window_rope` and `unrotated_size`. The sizes and windows must be there.
void read_rope(const JsonFields& top, DecoderConfig& config);

}  // namespace temper
