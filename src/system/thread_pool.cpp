#include "system/thread_pool.h"

#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace temper::cpu {
namespace {

// Ops follow each other within microseconds, and waking a sleeping thread takes tens of them.
constexpr double kSpinSeconds = 500e-6;

#ifdef __x86_64__
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
struct FlushSubnormals {};
#endif

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (await_tasks()) take_tasks(thread);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("wanted {} threads, but the system gave only {}: {}", threads, size(), error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  if (job.count == 1) {
    [[maybe_unused]] const FlushSubnormals flush;
    return job.call(job.context, 0, 0);
  }
  job_ = job;
  unfinished_ = job.count;
  {
    const std::lock_guard lock(mutex_);
    unclaimed_ = job.count;
  }
  wake_.notify_all();
  take_tasks(0);
  // Only tasks are waited for, never workers: one that the system has not scheduled holds nothing up.
  while (unfinished_ > 0) std::this_thread::yield();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  [[maybe_unused]] const FlushSubnormals flush;
  for (int64_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      job_.call(job_.context, job_.count - left, thread);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    --unfinished_;
    left = unclaimed_;
  }
}

bool ThreadPool::await_tasks() {
  for (const Stopwatch idle; idle.seconds() < kSpinSeconds; std::this_thread::yield()) {
    if (unclaimed_ > 0) return true;
  }
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
  return !stopping_;
}

}  // namespace temper::cpu
