#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "base/held_log.h"
#include "base/non_copyable.h"

namespace temper {

// A stream of jobs that are finished in order by the thread that adds them. While it finishes one block and
// fills another, other threads prepare the block between them.
class OrderedJobs : NonCopyable {
 public:
  struct Job : NonCopyable {
    virtual ~Job() = default;
    // Runs on any thread, or not at all, so it may only save finish() work: see Ahead. What it throws is
    // lost.
    virtual void prepare() {}
    virtual void finish() = 0;
  };

  struct Options {
    int threads = 0;                // 0 is one for each core; with 1, each job is finished as it is added
    bool stops_at_failure = false;  // a job that cannot be prepared is likely the last to be finished
  };

  // Finishes the jobs that `produce` adds, until one throws. What `produce` itself logs or throws comes after
  // the jobs that it has added so far. It must let every exception from add() pass.
  static void run(const Options& options, const std::function<void(OrderedJobs&)>& produce);

  // `bytes` is the size of the job's input, which stands for both its memory and its work.
  void add(std::unique_ptr<Job> job, int64_t bytes);
  // A job with nothing to prepare.
  void then(std::function<void()> finish);

 private:
  struct Entry {
    HeldLog before;  // the producer's lines
    std::unique_ptr<Job> job;
  };

  explicit OrderedJobs(const Options& options);
  ~OrderedJobs() { stopped_ = true; }

  bool is_full() const;
  void advance();
  void prepare_some();
  void finish(Entry entry);

  Options options_;
  HeldLog producer_log_;
  std::vector<Entry> filling_, preparing_;
  int64_t filled_bytes_ = 0;
  bool failed_ = false;
  std::atomic<size_t> next_ = 0;  // of preparing_
  std::atomic<bool> stopped_ = false;
  std::future<void> prepared_;  // last, as its destructor waits for the threads
};

}  // namespace temper
