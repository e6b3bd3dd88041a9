#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "train/train_options.h"

namespace temper {

struct TrainResult {
  int64_t steps = 0;  // taken
  bool interrupted = false;
  int64_t peak_bytes = 0;
  std::optional<double> loss;  // of the last step
  std::optional<double> valid_loss_before;
  std::optional<double> valid_loss_after;
};

// Loads, trains and writes the run folder. Ctrl-C or SIGTERM during the steps saves the adapter as it is.
TrainResult train(const TrainOptions& options);

// With TrainOptions::dry_run: goes as far as the plan, and writes nothing.
using PlanReport = std::function<void(const Plan&, const Backend&, const DecoderConfig&)>;
void dry_run(const TrainOptions& options, const PlanReport& report);

Json to_json(const TrainResult& result);

}  // namespace temper
