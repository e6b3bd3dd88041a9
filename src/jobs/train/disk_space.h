#pragma once

#include "options/train_options.h"
#include "run/run_folder.h"

namespace temper {

// What decides how much a run writes.
struct RunWrites {
  int64_t adapter_bytes = 0;  // in f32
  bool has_best = false;
  bool for_images = false;  // it also writes LoRA files, in f16
  int64_t steps_left = 0;
};

int64_t bytes_to_store(const Adapter& adapter);

// An Error if the folder's disk, or the limit on a file's size, has no room for the run's adapters and
// checkpoints.
void check_disk_space(const RunFolder& folder, const TrainOptions& options, const RunWrites& writes);

}  // namespace temper
