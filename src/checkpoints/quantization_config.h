#pragma once

#include "base/json_fields.h"

namespace temper {

// An Error, which names the method, if config.json says that the weights are quantised in a way that Temper
// does not read. Which modules are quantised is not looked at: each tensor is judged by itself.
void check_quantization_config(const JsonFields& config);

bool has_mxfp4_experts(const JsonFields& config);

}  // namespace temper
