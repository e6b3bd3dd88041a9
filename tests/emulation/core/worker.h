#pragma once

// Boost's fiber class would unwind a kernel's stack to abandon it, so we use the two calls beneath that
// class.
#include <boost/context/detail/fcontext.hpp>
#include <cstdint>
#include <optional>
#include <vector>

#include "emulation/core/launch.h"
#include "emulation/core/memory.h"

namespace temper::emulator {

using Context = boost::context::detail::fcontext_t;

struct PendingCopy {
  void* to;
  const void* from;
  unsigned bytes, size;
  unsigned batch;
};

// Where a thread has stopped.
struct Stop {
  enum class Kind { kCollective, kBarrier, kEnd };
  Kind kind;
  uint64_t place;  // a hash of the chain of calls
  bool operator==(const Stop&) const = default;
};

// One GPU thread.
struct Fiber {
  Context context;
  Position position;
  const void* first_frame;
  std::vector<PendingCopy> copies;
  unsigned closed_batches;
};

struct Job {
  const EntryPoint& entry;
  const LaunchShape& shape;
  void* const* arguments;
};

// Runs groups, one at a time, on the calling host thread. It keeps its stacks between launches.
class Worker {
 public:
  Worker();

  // Different values of `order` run the waves and lanes in different orders.
  std::optional<Fault> run_group(const Job& job, std::array<unsigned, 3> group, uint64_t order);
  GuardedBytes& signal_stack() { return signal_stack_; }

  // The rest is for the running fiber.
  static Worker* current() { return current_; }
  Fiber& fiber() { return *fiber_; }
  void stop_at(Stop stop, Model model, void* deposit);
  [[noreturn]] void abandon(Fault::Kind kind, const char* what);

 private:
  static void start_fiber(boost::context::detail::transfer_t from);
  void prepare_fibers(std::array<unsigned, 3> group);
  void run_waves(uint64_t order);
  void record_fault(Fault::Kind kind, const char* what);

  [[gnu::tls_model("initial-exec")]] static inline thread_local Worker* current_ = nullptr;

  const Job* job_ = nullptr;
  Context scheduler_ = nullptr;
  Fiber* fiber_ = nullptr;
  // The running wave's lanes take turns from first_ to last_.
  Fiber* first_ = nullptr;
  Fiber* last_ = nullptr;
  Stop first_stop_{};
  std::array<void*, 64> deposits_{};
  std::optional<Fault> fault_;

  std::vector<Fiber> fibers_;
  std::vector<std::unique_ptr<GuardedBytes>> stacks_;
  GuardedBytes group_memory_;
  GuardedBytes signal_stack_;
};

}  // namespace temper::emulator
