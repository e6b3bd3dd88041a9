#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "train/train_options.h"

namespace temper {

struct TrainResult {
  int64_t steps = 0;  // taken
  bool interrupted = false;
  std::optional<double> loss;  // of the last step
  std::optional<double> valid_loss_before;
  std::optional<double> valid_loss_after;
};

// Loads, trains and writes the run folder. Ctrl-C or SIGTERM during the steps saves the adapter as it is.
TrainResult train(const TrainOptions& options);

Json to_json(const TrainResult& result);

}  // namespace temper
