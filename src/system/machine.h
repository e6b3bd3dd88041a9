#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/files.h"

// What the operating system says about the processor and the memory.
namespace temper::cpu {

std::string processor_name();

struct Memory {
  int64_t total = 0;
  int64_t available = 0;  // counting file pages, which can be dropped
};

Memory machine_memory();
// The tightest limit among this process's control groups.
std::optional<Memory> cgroup_memory(const Path& root = "/");
// machine_memory(), within cgroup_memory().
Memory usable_memory();

int64_t peak_resident_bytes();

// A hint that changes only speed: on small pages, every row of a wide matrix needs a translation of its own.
void ask_for_huge_pages(void* start, size_t bytes);

}  // namespace temper::cpu
