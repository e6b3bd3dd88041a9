#include "run/run_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoints/adapter.h"
#include "hub/hub.h"
#include "run/run_record.h"

namespace temper {
namespace {

constexpr const char* kRowsFolder = "rows";  // a run that Python started may have its data there

bool is_finished_run(const Path& run) {
  const Path file = run / kRunRecordFile;
  return is_file(file) && RunRecord(read_json_object(file), run).finished;
}

void move_files(const std::vector<Path>& files, const Path& from, const Path& to) {
  for (const Path& file : files) {
    make_folders((to / file).parent_path());
    fs::rename(from / file, to / file);
  }
}

}  // namespace

Path nearest_existing(const Path& path) {
  Path existing = fs::absolute(path);
  while (!path_exists(existing) && existing.has_relative_path()) existing = existing.parent_path();
  return existing;
}

RunFolder::RunFolder(Path path, Options options) : path_(std::move(path)), options_(options) {
  const Path existing = nearest_existing(path_);
  if (!is_folder(existing)) fail("{}: cannot be a run folder, since {} is a file", path_, existing);
  if (access(existing.c_str(), W_OK | X_OK) != 0) fail_on(path_, "write");
  if (has("config.json") || has("params.json") || has(kPipelineIndexFile))
    fail("{}: this holds a model; choose another output", path_);
  if (has(kRunLockFile)) lock();
  if (lock_ && !foreign_file(path_) && is_finished_run(path_ / kRunNewFolder)) replace_old_run();
  replacing_ = has(kRunNewMetricsFile);
  // If only the old run can be resumed, --resume means that one.
  if (replacing_ && options_.resume && !options_.overwrite && !path_exists(checkpoint()) &&
      has(kRunCheckpointFile) && !is_finished_run(path_))
    replacing_ = false;
  start_ = inspect();
  refuse_foreign_files();
}

bool RunFolder::holds_more_than(const std::set<std::string>& names) const {
  const std::vector<Path> entries = entries_of(path_);
  return !std::all_of(entries.begin(), entries.end(), [&](const Path& entry) {
    const std::string name = entry.filename().string();
    if (name == kRowsFolder) return true;
    if (name == kRunSampleFolder || name == kRunSnapshotFolder || name == kRunCacheFolder)
      return has(kRunLockFile);
    if (name != kRunCheckpointFolder)
      return names.contains(name) || name == kRunLockFile || is_half_written(entry);
    const std::vector<Path> saved = entries_of(entry);
    return std::all_of(saved.begin(), saved.end(), is_half_written);
  });
}

// The new run has a folder for checkpoints only if the old one has a checkpoint in the usual place.
Path RunFolder::checkpoint() const {
  return (has(Path(kRunNewFolder) / kRunCheckpointFolder) ? output() : path_) / kRunCheckpointFile;
}

Path RunFolder::cache() {
  claim();
  if (!options_.resume) remove_cache();  // the model's files may have changed
  make_folders(path_ / kRunCacheFolder);
  return path_ / kRunCacheFolder;
}

RunFolder::Start RunFolder::inspect() const {
  const bool saved = path_exists(checkpoint());
  const bool finished =
      (options_.resume || (saved && !options_.overwrite)) && !replacing_ && is_finished_run(path_);
  if (options_.resume && finished) return Start::kFinished;
  if (options_.resume && saved) return Start::kFromCheckpoint;
  // A run that failed before its first checkpoint leaves only its metrics.
  if (options_.overwrite || !holds_more_than({kRunMetricsFile})) return Start::kAnew;
  if (options_.resume) {
    // The run was killed in the middle of finish().
    if (has(kRunMetricsFile) && has(kRunLockFile) &&
        !holds_more_than(
            {kRunMetricsFile, kRunBestFolder, kAdapterConfigFile, kAdapterWeightsFile, kLoraFile}))
      return Start::kAnew;
    fail("{}: there is no checkpoint to resume from; give --overwrite to start again in this folder", path_);
  }
  if (saved && !finished) {
    fail("{}: this holds an unfinished run; give --resume to continue it, or --overwrite to replace it",
         path_);
  }
  fail("{}: the folder is not empty; choose another, or give --overwrite to replace its run", path_);
}

void RunFolder::refuse_foreign_files() const {
  if (start_ == Start::kFinished) return;
  const std::optional<Path> file = foreign_file(path_);
  // A checkpoint that is resumed from is read, and so checked, before anything is written.
  if (!file || (start_ == Start::kFromCheckpoint && *file == checkpoint())) return;
  fail(
      "{}: this is no part of a Temper run here, and training would replace it; move it, or choose another "
      "output",
      file->string());
}

// The system releases the lock when the process ends, however it does. The file stays: removing it would let
// two processes lock two files.
void RunFolder::lock() {
  const Path file = path_ / kRunLockFile;
  lock_.reset(std::fopen(file.c_str(), "ae"));
  if (!lock_) fail_on(file, "write");
  // The web page holds the lock for an instant, to see whether the run is under way.
  for (int attempts_left = 5;; --attempts_left) {
    if (flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) == 0) return;
    if (errno != EWOULDBLOCK || attempts_left == 0) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (errno == EWOULDBLOCK) fail("{}: the run is in use by another process", path_);
  warn("{}: cannot lock ({}), so nothing keeps a second process out of this run", file, std::strerror(errno));
}

void RunFolder::claim() {
  if (lock_) return;
  make_folders(path_);
  lock();
  if (inspect() != start_) fail("{}: another process has written a run here meanwhile", path_);
  refuse_foreign_files();
}

void RunFolder::start(int64_t steps, const std::optional<std::string>& metrics) {
  claim();
  for (const Path& run : {path_, path_ / kRunNewFolder}) {
    for (const char* folder :
         {"", kRunCheckpointFolder, kRunBestFolder, kRunSampleFolder, kRunSnapshotFolder}) {
      for (const Path& entry : entries_of(run / folder)) {
        if (is_half_written(entry)) fs::remove(entry);
      }
    }
  }
  if (start_ == Start::kAnew) {
    start_anew();
  } else if (!replacing_) {
    fs::remove(path_ / kRunNewMetricsFile);
    remove_new_run();
  } else if (!has(kRunNewFolder)) {
    // Beside a checkpoint of version 1, the samples and snapshots are the new run's.
    make_folders(output());
    move_files(step_files(path_), path_, output());
  }
  make_folders(checkpoint().parent_path());
  const Path file = path_ / (replacing_ ? kRunNewMetricsFile : kRunMetricsFile);
  if (metrics) write_file(file, *metrics);
  metrics_.emplace(file, steps);
}

void RunFolder::start_anew() {
  if (replacing_) remove_checkpoint();  // of an earlier attempt
  fs::remove(path_ / kRunNewMetricsFile);
  remove_new_run();
  replacing_ = options_.overwrite &&
               (has(kRunCheckpointFile) || !adapter_files(path_).empty() || !best_files(path_).empty());
  if (replacing_) {
    make_folders(has(kRunCheckpointFile) ? output() / kRunCheckpointFolder : output());
  } else {
    remove_from(path_, step_files(path_));
    remove_from(path_, best_files(path_));
  }
}

void RunFolder::remove_new_run() const {
  const Path run = path_ / kRunNewFolder;
  for (const auto& files : {adapter_files(run), best_files(run), step_files(run)}) remove_from(run, files);
  fs::remove(run / kRunCheckpointFile);
  std::error_code not_empty;
  for (const char* folder : {kRunCheckpointFolder, kRunBestFolder, kRunSampleFolder, kRunSnapshotFolder})
    fs::remove(run / folder, not_empty);
  fs::remove(run, not_empty);
}

// The process may be killed anywhere in here, and call this again: the weights move first, and run.json last.
void RunFolder::replace_old_run() const {
  const Path run = path_ / kRunNewFolder;
  if (has(Path(kRunNewFolder) / kAdapterWeightsFile)) {
    std::vector<Path> extras = adapter_files(path_);  // that the new run may not have
    for (const char* name : {kAdapterWeightsFile, kAdapterConfigFile, kRunRecordFile})
      std::erase(extras, name);
    for (const auto& files : {extras, best_files(path_), step_files(path_)}) remove_from(path_, files);
    if (has(Path(kRunNewFolder) / kRunCheckpointFolder)) fs::remove(path_ / kRunCheckpointFile);
  }
  std::vector<Path> adapter = adapter_files(run);
  std::erase(adapter, kRunRecordFile);
  for (const auto& files : {adapter, best_files(run), step_files(run)}) move_files(files, run, path_);
  if (has(Path(kRunNewFolder) / kRunCheckpointFile)) move_files({kRunCheckpointFile}, run, path_);
  if (has(kRunNewMetricsFile)) fs::rename(path_ / kRunNewMetricsFile, path_ / kRunMetricsFile);
  move_files({kRunRecordFile}, run, path_);
  remove_new_run();
}

void RunFolder::announce(Json record, const std::string& device) {
  record["device"] = device;
  const std::string text = to_text(record) + "\n";
  const int descriptor = fileno(lock_.get());
  if (ftruncate(descriptor, 0) != 0 || write(descriptor, text.data(), text.size()) < 0)
    fail_on(path_ / kRunLockFile, "write");
}

void RunFolder::remove_checkpoint() const { fs::remove(checkpoint()); }

void RunFolder::write_best(const AdapterWriter& write, const Json& record) const {
  make_folders(output() / kRunBestFolder);
  write(output() / kRunBestFolder);
  write_run_record(output() / kRunBestFolder, record);
}

void RunFolder::finish(const AdapterWriter& write, const Json& record) {
  write(output());
  write_run_record(output(), record);
  if (!replacing_ || !RunRecord(record, path_).finished) return;
  replace_old_run();
  replacing_ = false;
}

}  // namespace temper
