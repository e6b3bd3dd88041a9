#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/files.h"
#include "base/json_fwd.h"
#include "run/run_files.h"

namespace temper {

// `path`, or else the closest folder above it that exists.
Path nearest_existing(const Path& path);

// A run's metrics.jsonl, which has a line for each step.
class MetricsFile {
 public:
  // Keeps the lines of the first `steps` steps, and drops any that follow.
  MetricsFile(Path path, int64_t steps);

  void add(const Json& line);
  // Waits until the lines are on the disk.
  void sync();

 private:
  Path path_;
  File file_{nullptr, std::fclose};
};

// What a training run leaves behind; docs/training.md describes the files. One process at a time may have it.
class RunFolder {
 public:
  struct Options {
    bool overwrite = false;
    bool resume = false;
  };
  enum class Start { kAnew, kFromCheckpoint, kFinished };

  // Throws unless a run may be written there. Nothing is touched yet, except that a run which was killed
  // while it took another's place is moved the rest of the way.
  RunFolder(Path path, Options options);

  Start start_from() const { return start_; }
  Path checkpoint() const;
  // Where the run's adapters and record go: the folder itself, unless that has a run to replace.
  Path output() const { return replacing_ ? path_ / kRunNewFolder : path_; }
  // Folders for image models, which their writers make.
  Path samples() const { return output() / kRunSampleFolder; }
  Path snapshots() const { return output() / kRunSnapshotFolder; }
  // The folder for latents and encoded prompts. This claims the run folder for this process, as start() does.
  Path cache();

  // `steps` are taken already. Their `metrics` are in the folder, unless the checkpoint had them. A run that
  // is being overwritten stays whole until finish().
  void start(int64_t steps, const std::optional<std::string>& metrics);
  // After start(): writes the record into the lock file, where the web page finds it before there is a
  // run.json.
  void announce(Json record, const std::string& device);
  MetricsFile& metrics() { return metrics_.value(); }

  void remove_checkpoint() const;
  void remove_cache() const { remove_from(path_, cache_files(path_)); }
  using AdapterWriter = std::function<void(const Path& folder)>;
  void write_best(const AdapterWriter& write, const Json& record) const;  // before finish()
  // Unless the record says that the run was interrupted, the run also takes the place of the one that it
  // overwrites.
  void finish(const AdapterWriter& write, const Json& record);

 private:
  bool has(const Path& name) const { return path_exists(path_ / name); }
  bool holds_more_than(const std::set<std::string>& names) const;
  Start inspect() const;
  void refuse_foreign_files() const;
  void lock();
  void claim();
  void start_anew();
  void remove_new_run() const;
  void replace_old_run() const;

  Path path_;
  Options options_;
  Start start_ = Start::kAnew;
  bool replacing_ = false;  // whether this run is the new one of two
  File lock_{nullptr, std::fclose};
  std::optional<MetricsFile> metrics_;
};

}  // namespace temper
