#pragma once

#include "jobs/train/train_setup.h"

namespace temper {

// An Error if the folder's disk, or the limit on a file's size, has no room for the run's adapters and
// checkpoints.
void check_disk_space(const RunFolder& folder, const TrainOptions& options, const RunShape& shape,
                      int64_t steps_taken);

}  // namespace temper
