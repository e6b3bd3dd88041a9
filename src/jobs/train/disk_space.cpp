#include "jobs/train/train_setup.h"

#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper {
namespace {

constexpr int64_t kSmallFileBytes = 64 * kKiB;  // the records, and each file's last block

int64_t checkpoint_bytes(const TrainOptions& options, const RunShape& shape) {
  const int64_t copies = 1 + (shape.held_out_items > 0 ? 1 : 0) + (options.image.ema_decay > 0 ? 1 : 0);
  const int64_t moments = options.plan.eight_bit_moments ? shape.adapter_bytes / 2 : 2 * shape.adapter_bytes;
  return copies * shape.adapter_bytes + moments;
}

void check_file_limit(const Path& file, int64_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur >= static_cast<rlim_t>(bytes)) return;
  fail("{}: cannot write {}, since `ulimit -f` allows {}", file, format_bytes(bytes),
       format_bytes(static_cast<int64_t>(limit.rlim_cur)));
}

}  // namespace

void check_disk_space(const RunFolder& folder, const TrainOptions& options, const RunShape& shape,
                      int64_t steps_taken) {
  const int64_t checkpoint = options.save_every == 0 ? 0 : checkpoint_bytes(options, shape);
  check_file_limit(folder.checkpoint(), checkpoint);
  check_file_limit(folder.output() / kAdapterWeightsFile, shape.adapter_bytes);

  const int64_t lora = shape.kind == ModelKind::kImage ? shape.adapter_bytes / 2 : 0;  // in f16
  const int64_t adapters =
      (shape.held_out_items > 0 ? 2 : 1) * (shape.adapter_bytes + lora) + kSmallFileBytes;
  const int64_t snapshots =
      options.save_every > 0 ? (shape.schedule.steps - steps_taken) / *options.save_every * lora : 0;
  // The last checkpoint stays while the next, or the adapters, are written. A resumed run has it already.
  const int64_t last = folder.start_from() == RunFolder::Start::kFromCheckpoint ? 0 : checkpoint;
  const int64_t needed = last + std::max(checkpoint, adapters) + snapshots;

  std::error_code unknown;
  const fs::space_info disk = fs::space(nearest_existing(options.output), unknown);
  // Some network file systems report no size at all.
  if (unknown || disk.capacity == 0 || disk.available >= static_cast<uintmax_t>(needed)) return;
  const auto free = static_cast<int64_t>(disk.available);
  fail("{}: the run needs {} of disk, and {} is free: make room, or choose another output{}", options.output,
       format_bytes(needed), format_bytes(free),
       adapters <= free ? ", or give --save-every 0 to do without checkpoints" : "");
}

}  // namespace temper
