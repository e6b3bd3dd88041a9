#pragma once

#include <csignal>

namespace temper {

// While one lives, the first Ctrl-C or SIGTERM only sets a flag, so that work can stop at a clean point.
// A second one ends the process.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  bool interrupted() const;

 private:
  struct sigaction before_interrupt_{};
  struct sigaction before_terminate_{};
};

constexpr int kInterruptedStatus = 130;

}  // namespace temper
