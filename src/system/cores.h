#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/files.h"

namespace temper {

// How many threads or compilers to run at once: the physical cores within this process's affinity and CPU
// quota. On Apple's chips, all but the efficiency cores.
int usable_cores();

// The tightest CPU quota among this process's control groups, rounded up.
std::optional<int> cgroup_cores(const Path& root = "/");

// One kind of core in an Apple chip, as `sysctl hw.perflevel0` and so on give it.
struct CoreLevel {
  std::string name;
  int cores = 0;
};

// `levels` has the fastest first.
int performance_cores(std::span<const CoreLevel> levels);

}  // namespace temper
