#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/files.h"

// What the operating system says about the processor and the memory.
namespace temper::cpu {

std::string processor_name();

// Physical cores within this process's affinity and CPU quota; on Apple's chips, the performance cores.
int usable_cores();

struct Memory {
  int64_t total = 0;
  int64_t available = 0;  // counting file pages, which can be dropped
};

Memory usable_memory();
int64_t peak_resident_bytes();

// A hint that changes only speed: on small pages, every row of a wide matrix needs a translation of its own.
void ask_for_huge_pages(void* start, size_t bytes);

// The tightest limits among this process's control groups (version 1 or 2) and their ancestors.
struct CgroupLimits {
  std::optional<int> cores;
  std::optional<Memory> memory;
};

CgroupLimits cgroup_limits(const Path& root = "/");

}  // namespace temper::cpu
