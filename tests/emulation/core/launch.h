#pragma once

#include <array>
#include <optional>
#include <string>

#include "emulation/core/device.h"

namespace temper::emulator {

constexpr unsigned kMaxGroupThreads = 1024;
constexpr unsigned kMaxGroupBytes = 256 * 1024;

struct LaunchShape {
  std::array<unsigned, 3> grid{1, 1, 1};
  unsigned threads = 0;  // in each group: whole waves
  unsigned wave = 32;
  unsigned group_bytes = 0;
};

struct Fault {
  enum class Kind { kAddress, kMisaligned, kOther };
  Kind kind;
  std::string line;  // names the kernel, the group and the thread
};

// Runs a kernel to its end, or to its first fault, which it also reports on standard error.
//
// Each thread is a fiber, and groups are spread over the cores. A wave runs from one barrier to the next
// before another wave starts, and so does a lane between collectives. Their order differs between
// neighbouring groups and between a kernel's successive launches, so that a missing barrier gives wrong
// numbers.
std::optional<Fault> launch(const EntryPoint& entry, const LaunchShape& shape, void* const* arguments);

}  // namespace temper::emulator
