#pragma once

#include <array>
#include <csignal>

#include "base/non_copyable.h"

namespace temper {

// While an InterruptWatch lives, the first Ctrl-C, SIGTERM or SIGHUP only sets a flag, so that work can stop
// at a clean point. A second Ctrl-C ends the process.
class InterruptWatch : NonCopyable {
 public:
  InterruptWatch();
  ~InterruptWatch();

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};
  std::array<struct sigaction, kSignals.size()> before_{};
};

// Whether the living InterruptWatch, if there is one, has seen a signal.
bool interrupted();

// Has the effect of a SIGTERM on the living InterruptWatch.
void request_interrupt();

constexpr int kInterruptedStatus = 130;

}  // namespace temper
