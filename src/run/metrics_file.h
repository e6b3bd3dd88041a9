#pragma once

#include "base/files.h"
#include "base/json_fwd.h"

namespace temper {

// A run's metrics.jsonl, which has a line for each step.
class MetricsFile {
 public:
  // Keeps the lines of the first `steps` steps, and drops any that follow.
  MetricsFile(Path path, int64_t steps);

  void add(const Json& line);
  // Waits until the lines are on the disk.
  void sync();

 private:
  Path path_;
  File file_{nullptr, std::fclose};
};

}  // namespace temper
