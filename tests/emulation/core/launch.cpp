#include "emulation/core/launch.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "emulation/core/report.h"
#include "emulation/core/worker.h"
#include "system/cores.h"

namespace temper::emulator {
namespace {

// Each worker maps two regions for every fiber, and Linux allows a process about 65,000.
constexpr unsigned kMaxWorkers = 16;

// While it lives, a kernel that touches a guard page or traps ends its launch instead of the process.
class FaultHandlers {
 public:
  FaultHandlers() {
    struct sigaction action{};
    action.sa_handler = handle;
    // The handler leaves by a context switch, which would not unblock its signal.
    action.sa_flags = SA_ONSTACK | SA_NODEFER;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &before_[i]);
  }

  ~FaultHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

  static void handle(int signal) {
    Worker* worker = Worker::current();
    if (worker == nullptr) {  // the host's own crash
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    } else if (signal == SIGILL || signal == SIGTRAP) {
      worker->abandon(Fault::Kind::kMisaligned, "makes a misaligned access");
    } else if (signal == SIGFPE) {
      worker->abandon(Fault::Kind::kOther, "divides an integer by zero");
    } else {
      worker->abandon(Fault::Kind::kAddress, "goes outside its buffers, its group memory or its stack");
    }
  }

  std::array<struct sigaction, kSignals.size()> before_{};
};

// The groups of one launch, which workers take in turn.
class Groups {
 public:
  Groups(const Job& job, uint64_t earlier_launches)
      : job_(job),
        earlier_launches_(earlier_launches),
        count_(uint64_t{job.shape.grid[0]} * job.shape.grid[1] * job.shape.grid[2]) {}

  uint64_t count() const { return count_; }
  const std::optional<Fault>& fault() const { return fault_; }

  void work(Worker& worker) {
    const stack_t stack{.ss_sp = worker.signal_stack().data(), .ss_size = worker.signal_stack().size()};
    stack_t before{};
    sigaltstack(&stack, &before);
    for (uint64_t turn = next_++; turn < count_; turn = next_++) {
      const uint64_t index = earlier_launches_ % 2 == 0 ? turn : count_ - 1 - turn;
      if (auto fault = worker.run_group(job_, group_at(index), index + earlier_launches_))
        record(turn, std::move(*fault));
    }
    sigaltstack(&before, nullptr);
  }

 private:
  std::array<unsigned, 3> group_at(uint64_t index) const {
    const auto& grid = job_.shape.grid;
    return {static_cast<unsigned>(index % grid[0]), static_cast<unsigned>(index / grid[0] % grid[1]),
            static_cast<unsigned>(index / grid[0] / grid[1])};
  }

  // Keeps the earliest group's fault, so that the report does not depend on the number of cores.
  void record(uint64_t turn, Fault fault) {
    next_ = count_;
    const std::lock_guard lock(mutex_);
    if (fault_ && fault_turn_ < turn) return;
    fault_ = std::move(fault);
    fault_turn_ = turn;
  }

  const Job& job_;
  uint64_t earlier_launches_;
  uint64_t count_;
  std::atomic<uint64_t> next_ = 0;
  std::mutex mutex_;
  std::optional<Fault> fault_;
  uint64_t fault_turn_ = 0;
};

}  // namespace

std::optional<Fault> launch(const EntryPoint& entry, const LaunchShape& shape, void* const* arguments) {
  TEMPER_ASSERT(shape.wave == 32 || shape.wave == 64);
  TEMPER_ASSERT(shape.threads > 0 && shape.threads <= kMaxGroupThreads &&
                shape.group_bytes <= kMaxGroupBytes);
  if (shape.threads % shape.wave != 0) {
    Fault fault{Fault::Kind::kOther, fmt::format("{}: {} threads are not whole waves of {}", entry.name,
                                                 shape.threads, shape.wave)};
    report(fault.line);
    return fault;
  }

  static std::mutex mutex;
  static std::vector<Worker> workers(std::min<unsigned>(usable_cores(), kMaxWorkers));
  static std::map<std::string, uint64_t> launches;
  const std::lock_guard lock(mutex);
  const FaultHandlers handlers;

  const Job job{entry, shape, arguments};
  Groups groups(job, launches[entry.name]++);
  std::vector<std::thread> helpers;
  for (size_t i = 1; i < std::min<uint64_t>(workers.size(), groups.count()); ++i)
    helpers.emplace_back([&, i] { groups.work(workers[i]); });
  groups.work(workers[0]);
  for (std::thread& helper : helpers) helper.join();
  if (groups.fault()) report(groups.fault()->line);
  return groups.fault();
}

}  // namespace temper::emulator
