#pragma once

#include <optional>
#include <vector>

#include "base/json_fwd.h"
#include "data/text/dataset.h"
#include "models/language/files/model_source.h"

namespace temper {

struct CheckRows {
  std::vector<Example> examples;
  bool held_out = true;  // or else they were trained on
};

// The rows that a run held out, read again as its record says; or, if those are too few to tell
// anything, a sample of the rows that it was trained on. Throws if the rows are gone or have changed.
CheckRows rows_to_check(const ModelSource& run);

}  // namespace temper
