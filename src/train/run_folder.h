#pragma once

#include <fstream>

#include "base/files.h"
#include "base/json_fwd.h"
#include "models/model_source.h"

namespace temper {

constexpr const char* kRunMetricsFile = "metrics.jsonl";
// The metrics of a run that is to replace another. While they are there, run.json is not that run's.
constexpr const char* kRunNewMetricsFile = "metrics.jsonl.new";
constexpr const char* kRunLockFile = ".lock";
constexpr const char* kRunSampleFolder = "samples";
constexpr const char* kRunCacheFolder = "cache";

// What a training run leaves behind; docs/training.md describes the files. One process at a time may have it.
class RunFolder {
 public:
  struct Options {
    bool overwrite = false;
    bool resume = false;
  };
  enum class Start { kAnew, kFromCheckpoint, kFinished };

  // Throws unless a run may be written there. Nothing is touched yet.
  RunFolder(Path path, Options options);

  Start start_from() const { return start_; }
  Path checkpoint() const;
  Json read_record() const;
  // Folders for image models, which their writers make.
  Path samples() const;
  Path snapshots() const;
  // For what can be made again. It takes the folder for this process, as start() does.
  Path cache();

  // `metrics` are those of the steps taken already. The adapter, record and metrics of a run that is being
  // overwritten stay as they are until finish().
  void start(std::string metrics);
  // After start(). It tells the web page of a run that has no run.json yet, in the lock's file.
  void announce(Json record, const std::string& device);
  void add_metrics(const Json& line);
  const std::string& metrics() const { return metrics_; }

  void remove_checkpoint() const;
  void remove_cache() const;
  using AdapterWriter = std::function<void(const Path& folder)>;
  // Both come before finish().
  void write_best(const AdapterWriter& write, const Json& record) const;
  void remove_best() const;
  void finish(const AdapterWriter& write, const Json& record);

 private:
  bool has(const Path& name) const;
  bool holds_more_than(const std::set<std::string>& names) const;
  Start inspect() const;
  void lock();
  void claim();

  Path path_;
  Options options_;
  Start start_ = Start::kAnew;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> lock_{nullptr, std::fclose};
  Path metrics_path_;
  std::ofstream metrics_file_;
  std::string metrics_;
};

}  // namespace temper
