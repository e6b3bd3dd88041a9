#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/non_copyable.h"
#include "infer/text/engine.h"
#include "server/http/server.h"

namespace temper::server {

struct QueueLimits {
  int64_t waiting = 256;          // choices, beyond those that run
  int64_t unread_tokens = 16384;  // a job whose reader is further behind than this is ended
};

// The choices that are running and waiting, and the tokens that it has generated since the start.
struct Load {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t generated_tokens = 0;
};

// Runs the engine on one thread, for jobs from any other thread. The engine's thread never waits for a job's
// reader.
class EngineLoop {
  struct Mailbox;

 public:
  struct Update {
    size_t choice;
    GenerationEvent event;
  };

  // The choices of one HTTP request. Destroying it cancels what is left of them.
  class Job : NonCopyable {
   public:
    // Throws an HttpError if the queue is full or the loop has ended. The choices must have been checked.
    Job(EngineLoop& loop, std::vector<GenerationRequest> choices);
    ~Job();

    // Hands each update to `use` until all choices have ended or the client has left. A failure is an
    // HttpError.
    void follow(Exchange& exchange, const std::function<void(Update&)>& use);

   private:
    std::vector<Update> take_updates();

    EngineLoop& loop_;
    size_t unfinished_;
    std::shared_ptr<Mailbox> mailbox_;
  };

  // The engine must outlive the loop, and the loop its jobs.
  EngineLoop(Engine& engine, const QueueLimits& limits) : engine_(engine), limits_(limits) {}

  // Only for what is safe from any thread.
  const Engine& engine() const { return engine_; }
  Load load() const;

  // Call on the thread that made the engine. `should_stop` is asked before each step, and ten times a second
  // while there is no work. Unfinished jobs then fail with a 503; after an exception, which is rethrown, with
  // a 500.
  void run(const std::function<bool()>& should_stop);

 private:
  struct Choice {
    std::shared_ptr<Mailbox> mailbox;
    size_t index = 0;
    int64_t generated = 0;
  };

  void admit_jobs();
  void deliver(std::vector<GenerationEvent> events);
  void close(const HttpError& reason);
  void count_load();

  Engine& engine_;
  QueueLimits limits_;
  mutable std::mutex mutex_;  // guards the members below, and every mailbox
  std::condition_variable job_came_;
  std::vector<std::shared_ptr<Mailbox>> new_jobs_;
  std::map<RequestId, Choice> choices_;  // in the engine
  Load load_;
  std::optional<HttpError> closed_;
};

}  // namespace temper::server
