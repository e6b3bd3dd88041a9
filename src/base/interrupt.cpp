#include "base/interrupt.h"

#include <unistd.h>

#include <atomic>

namespace temper {
namespace {

std::atomic<bool> signalled = false;

void on_signal(int signal) {
  if (signalled.exchange(true) && signal == SIGINT) _exit(kInterruptedStatus);
}

}  // namespace

InterruptWatch::InterruptWatch() {
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &before_[i]);
    if (before_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);  // nohup's choice stands
  }
}

InterruptWatch::~InterruptWatch() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
  signalled = false;
}

bool interrupted() { return signalled; }

void request_interrupt() { signalled = true; }

}  // namespace temper
