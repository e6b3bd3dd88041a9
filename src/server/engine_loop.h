#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "infer/text/engine.h"
#include "server/http.h"

namespace temper::server {

struct QueueLimits {
  int64_t waiting = 256;          // choices, beyond those that run
  int64_t unread_tokens = 16384;  // a job whose reader is further behind than this is ended
};

// Choices that the engine has, and the tokens that it has generated since the start.
struct Load {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t generated_tokens = 0;
};

// Runs the engine on one thread, for jobs that come from any. That thread never waits for a job's reader.
class EngineLoop {
  struct Mailbox;

 public:
  struct Update {
    size_t choice;
    GenerationEvent event;
  };

  // The choices of one HTTP request. Destroying it cancels what is left of them.
  class Job {
   public:
    // Throws an HttpError if the queue is full or the loop has ended. The choices must have been checked.
    Job(EngineLoop& loop, std::vector<GenerationRequest> choices);
    ~Job();
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;

    // What has come since the last call, waiting this long for something. A failure is an HttpError.
    std::vector<Update> take(std::chrono::milliseconds patience);
    bool finished() const { return unfinished_ == 0; }  // and taken

   private:
    EngineLoop& loop_;
    size_t unfinished_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  // The engine must outlive the loop, and the loop its jobs.
  EngineLoop(Engine& engine, const QueueLimits& limits) : engine_(engine), limits_(limits) {}

  // Only for what is safe from any thread.
  const Engine& engine() const { return engine_; }
  Load load() const;

  // On the thread that made the engine. `should_stop` is asked before each step, and ten times a second while
  // there is no work. Unfinished jobs then fail with a 503; after an exception, which goes on, with a 500.
  void run(const std::function<bool()>& should_stop);

 private:
  struct Choice {
    std::shared_ptr<Mailbox> mailbox;
    size_t index = 0;
    int64_t generated = 0;
  };

  void take_orders();
  void deliver(std::vector<GenerationEvent> events);
  void close(const HttpError& reason);
  void count_load();

  Engine& engine_;
  QueueLimits limits_;
  mutable std::mutex mutex_;  // for what follows, and for every mailbox
  std::condition_variable job_came_;
  std::vector<std::shared_ptr<Mailbox>> new_jobs_;
  std::map<RequestId, Choice> choices_;  // in the engine
  Load load_;
  std::optional<HttpError> closed_;
};

}  // namespace temper::server
