#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/non_copyable.h"

namespace temper::cpu {

// The calling thread and `threads - 1` workers. It is used from one thread at a time.
class ThreadPool : NonCopyable {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, and returns when all have finished. Tasks start
  // in order, each on whichever thread is free, so `thread` may choose scratch memory but never a result.
  // Subnormal numbers count as zero inside a task on x86, where they are slow.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run({count, &task, [](const void* context, int64_t index, int thread) {
           (*static_cast<const Task*>(context))(index, thread);
         }});
  }

 private:
  struct Job {
    int64_t count = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int64_t index, int thread) = nullptr;
  };

  void run(const Job& job);
  void take_tasks(int thread);
  bool await_tasks();  // false once the pool is stopping
  void stop();

  Job job_;  // is not changed while any task is unfinished
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;

  std::mutex mutex_;  // for the members below
  std::condition_variable wake_;
  bool stopping_ = false;
  std::exception_ptr failure_;

  std::vector<std::thread> workers_;
};

}  // namespace temper::cpu
