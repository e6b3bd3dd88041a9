#pragma once

#include "base/json_fwd.h"
#include "options/train_options.h"

namespace temper {

// Gives each option that was left to its default the value in a run's record, since another release may have
// chosen it, and makes the rows as that run made them. `source` names the record in errors.
void take_recorded_options(const Json& record, const std::string& source, TrainOptions& options);

}  // namespace temper
