#pragma once

#include <optional>
#include <vector>

#include "base/json_fwd.h"
#include "data/dataset.h"

namespace temper {

// The rows that a run held out, read again as its run.json, `record`, says. If they cannot be had as they
// were then, or there were none, the Error says so.
std::vector<Example> held_out_rows(const Json& record, const Path& record_file, const TextCodec& codec);

}  // namespace temper
