#include "base/interrupt.h"

#include <unistd.h>

#include <atomic>

namespace temper {
namespace {

std::atomic<bool> signalled = false;

void on_signal(int /*signal*/) {
  if (signalled.exchange(true)) _exit(kInterruptedStatus);
}

}  // namespace

InterruptWatch::InterruptWatch() {
  signalled = false;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &before_interrupt_);
  sigaction(SIGTERM, &action, &before_terminate_);
}

InterruptWatch::~InterruptWatch() {
  sigaction(SIGINT, &before_interrupt_, nullptr);
  sigaction(SIGTERM, &before_terminate_, nullptr);
}

bool InterruptWatch::interrupted() const { return signalled; }

}  // namespace temper
