#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "train/train_options.h"

namespace temper {

struct TrainResult {
  int64_t steps = 0;  // taken, with those before a resume
  int64_t skipped_steps = 0;
  bool interrupted = false;
  int64_t peak_bytes = 0;
  std::optional<double> loss;  // of the last step
  std::optional<double> valid_loss_before;
  std::optional<double> valid_loss_after;
  std::optional<int64_t> best_step;
  std::optional<double> best_valid_loss;
};

using DeviceOpener = std::function<std::unique_ptr<Backend>(const DeviceOptions&)>;

// Loads, trains and writes the run folder. Ctrl-C or SIGTERM during the steps saves a checkpoint, and the
// adapter as it is.
TrainResult train(const TrainOptions& options, const DeviceOpener& open = open_device);

// With TrainOptions::dry_run: goes as far as the plan, and writes nothing.
using PlanReport = std::function<void(const Plan&, const Backend&, const DecoderConfig&)>;
void dry_run(const TrainOptions& options, const PlanReport& report);

Json to_json(const TrainResult& result);

}  // namespace temper
