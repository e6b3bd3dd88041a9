#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "web/process.h"
#include "web/recipe.h"

namespace temper::web {

constexpr int kQueueFormatVersion = 1;
constexpr int64_t kMostWaitingJobs = 100;

// The command with these arguments, on that device if it is not empty.
using CommandMaker = std::function<Command(Arguments arguments, const std::string& device)>;

// A run's training, or one of its exports. A run that is resumed keeps its job, and so its log.
struct QueuedJob {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
  int64_t id = 0;
  std::string run;
  std::string export_folder;  // empty for training
  Json request;               // see recipe.h
  std::string device;         // empty if it needs none, and so never waits
  bool made_folder = false;
  bool waiting = true;
  bool stop_asked = false;
  int64_t log_start = 0;  // of its last attempt, in bytes

  bool trains() const { return export_folder.empty(); }
};

// Starts jobs in their order, one at a time on each device. All that it knows is on the disk, so another
// server can take over or work beside this one. A job's process holds the lock on its log for as long as it
// lives.
class JobQueue {
 public:
  // `clear_device` is called before a job starts there.
  JobQueue(const Workspace& workspace, CommandMaker command,
           std::function<void(const std::string&)> clear_device)
      : workspace_(workspace), command_(std::move(command)), clear_device_(std::move(clear_device)) {}

  // All jobs, except those whose run folder is gone.
  std::vector<QueuedJob> jobs() const;
  Path log_of(const QueuedJob& job) const;
  Path result_of(const QueuedJob& job) const;  // its standard output
  bool is_running(const QueuedJob& job) const;
  // Whether the command line has trained in the job's folder since, and perhaps something else.
  bool is_replaced(const QueuedJob& job) const;

  void add_run(const std::string& run, const Json& recipe, const std::string& device);
  // Queues `job` in place of the job of the same run and export, which must have ended.
  void submit(QueuedJob job);
  // Takes a job out of the queue, or asks its process to stop. The process may be one from the command line.
  void stop(const std::string& run, const std::string& export_folder);
  // Deletes a run that add_run() made, and that nothing else needs.
  void remove(const std::string& run);

  // Starts the jobs that are due. Call from one thread only.
  void advance();

 private:
  void edit(const std::function<void(std::vector<QueuedJob>&)>& change);
  void save(const std::vector<QueuedJob>& jobs) const;
  void enqueue(QueuedJob job, std::vector<QueuedJob>& jobs) const;
  void refuse_if_busy(const std::string& run, const std::vector<QueuedJob>& jobs, bool also_exports) const;
  // An Error if something outside the folder `name` needs what is in it: a run or an adapter anywhere in the
  // workspace, a job that has yet to finish, or the server's own model. `action` is "deleted" or "replaced".
  void refuse_if_needed(const std::string& name, const char* action) const;  // in needs.cpp
  Arguments arguments_of(const QueuedJob& job) const;
  void start(QueuedJob& job, const std::vector<QueuedJob>& jobs);

  const Workspace& workspace_;
  CommandMaker command_;
  std::function<void(const std::string&)> clear_device_;
  std::vector<pid_t> unreaped_;
};

}  // namespace temper::web
