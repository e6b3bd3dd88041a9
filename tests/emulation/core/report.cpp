#include "emulation/core/report.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace temper::emulator {
namespace {

// Made before any stand-in library's statics, so destroyed after them.
struct Verdict {
  std::atomic<bool> violated = false;

  ~Verdict() {
    if (!violated) return;
    std::fflush(nullptr);
    _exit(kViolationStatus);
  }
} verdict;

}  // namespace

void report(std::string_view line) {
  std::fprintf(stderr, "emulator: %.*s\n", static_cast<int>(line.size()), line.data());
}

void violation(std::string_view line) {
  report(line);
  verdict.violated = true;
}

}  // namespace temper::emulator
