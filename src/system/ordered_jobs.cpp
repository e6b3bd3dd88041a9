#include "system/ordered_jobs.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/integers.h"
#include "system/cores.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

constexpr int64_t kJobBytes = 256;  // what a job counts for besides its input
// A thread's share of a block. Tokenizing the least takes some milliseconds, far longer than starting it.
constexpr int64_t kLeastShareBytes = 32 * kKiB, kShareBytes = 256 * kKiB;
constexpr int64_t kShareJobs = 4;  // so that large jobs of unequal size keep all threads busy
constexpr int64_t kMostBlockBytes = 32 * kMiB;

struct PlainJob final : OrderedJobs::Job {
  explicit PlainJob(std::function<void()> given) : action(std::move(given)) {}
  void finish() override { action(); }

  std::function<void()> action;
};

}  // namespace

OrderedJobs::OrderedJobs(const Options& options) : options_(options) {
  if (options_.threads == 0) options_.threads = usable_cores();
}

void OrderedJobs::run(const Options& options, const std::function<void(OrderedJobs&)>& produce) {
  OrderedJobs jobs(options);
  std::exception_ptr failure;
  try {
    const HeldLog::Scope scope(&jobs.producer_log_);
    produce(jobs);
  } catch (...) {
    if (jobs.failed_) throw;
    failure = std::current_exception();
  }
  while (!jobs.filling_.empty() || !jobs.preparing_.empty()) jobs.advance();
  jobs.producer_log_.release();
  if (failure) std::rethrow_exception(failure);
}

void OrderedJobs::add(std::unique_ptr<Job> job, int64_t bytes) {
  Entry entry{std::exchange(producer_log_, {}), std::move(job)};
  if (options_.threads == 1) return finish(std::move(entry));
  filling_.push_back(std::move(entry));
  filled_bytes_ += kJobBytes + bytes;
  if (is_full()) advance();
}

void OrderedJobs::then(std::function<void()> finish) {
  add(std::make_unique<PlainJob>(std::move(finish)), 0);
}

bool OrderedJobs::is_full() const {
  const int64_t shares = std::min(filled_bytes_ / kShareBytes, std::ssize(filling_) / kShareJobs);
  return shares >= options_.threads || filled_bytes_ >= kMostBlockBytes;
}

void OrderedJobs::advance() {
  // Not get(): if the system refuses a thread, the jobs are only left unprepared.
  if (prepared_.valid()) std::exchange(prepared_, {}).wait();
  std::vector<Entry> ready = std::exchange(preparing_, std::exchange(filling_, {}));
  const int64_t shares = std::exchange(filled_bytes_, 0) / kLeastShareBytes;
  const auto threads = std::min<int64_t>({options_.threads, shares, std::ssize(preparing_)});
  if (threads > 1) {
    next_ = 0;
    stopped_ = false;
    prepared_ =
        std::async([this, threads] { parallel_for(threads, threads, [&](int64_t) { prepare_some(); }); });
  }
  for (Entry& entry : ready) finish(std::move(entry));
}

void OrderedJobs::prepare_some() {
  for (size_t i = next_++; i < preparing_.size() && !stopped_; i = next_++) {
    try {
      preparing_[i].job->prepare();
    } catch (...) {
      if (options_.stops_at_failure) stopped_ = true;
    }
  }
}

void OrderedJobs::finish(Entry entry) {
  const HeldLog::Scope scope(nullptr);
  try {
    entry.before.release();
    entry.job->finish();
  } catch (...) {
    failed_ = true;
    throw;
  }
}

}  // namespace temper
