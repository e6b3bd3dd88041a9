#pragma once

#include "options/train_options.h"
#include "run/run_record.h"

namespace temper {

// Loads, trains and writes the run folder. Ctrl-C or SIGTERM during the steps saves a checkpoint, and the
// adapter as it is. Of several ranks, only rank 0 writes, and only its result counts.
TrainResult train(const TrainOptions& options, const DeviceOpener& open = open_device);

// With TrainOptions::dry_run: goes as far as the plan, and writes nothing.
void dry_run(const TrainOptions& options, const PlanReport& report);

}  // namespace temper
