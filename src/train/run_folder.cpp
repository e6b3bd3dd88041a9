#include "train/run_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "diffusion/lora_file.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBestFolder = "best";
constexpr const char* kCheckpointFolder = "checkpoints";
constexpr const char* kCheckpointName = "last.safetensors";
constexpr const char* kSnapshotFolder = "steps";
constexpr const char* kStepPrefix = "step_";  // of samples and snapshots
constexpr const char* kRowsFolder = "rows";   // the Python package writes it before the run starts

// What an AtomicFile of ours leaves if the process is killed.
bool is_half_written(const Path& path) {
  const std::string name = path.filename().string();
  const auto ours = {kRunMetricsFile,     kRunRecordFile, kCheckpointName, kAdapterConfigFile,
                     kAdapterWeightsFile, kLoraFile,      kStepPrefix};
  return AtomicFile::is_temporary(path) &&
         std::any_of(ours.begin(), ours.end(), [&](const char* start) { return name.starts_with(start); });
}

// And the folder too, if that empties it.
void remove_files(const Path& folder, std::string_view prefix) {
  for (const Path& entry : entries_of(folder)) {
    if (entry.filename().string().starts_with(prefix)) fs::remove(entry);
  }
  std::error_code not_empty;
  if (fs::is_directory(folder, not_empty)) fs::remove(folder, not_empty);
}

void write_adapter_and_record(const Path& folder, const RunFolder::AdapterWriter& write, const Json& record) {
  write(folder);
  write_file(folder / kRunRecordFile, to_text(record, 2) + "\n");
}

}  // namespace

RunFolder::RunFolder(Path path, Options options) : path_(std::move(path)), options_(options) {
  std::error_code ignored;
  Path existing = fs::absolute(path_);
  while (!fs::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing, ignored))
    fail("{}: cannot be a run folder, since {} is a file", path_.string(), existing.string());
  if (access(existing.c_str(), W_OK | X_OK) != 0)
    fail("{}: cannot write: {}", path_.string(), std::strerror(errno));
  if (has("config.json") || has("params.json") || has(kPipelineIndexFile))
    fail("{}: this holds a model; choose another output", path_.string());
  if (has(kRunLockFile)) lock();
  start_ = inspect();
}

bool RunFolder::has(const Path& name) const {
  std::error_code ignored;
  return fs::exists(path_ / name, ignored);
}

bool RunFolder::holds_more_than(const std::set<std::string>& names) const {
  const std::vector<Path> entries = entries_of(path_);
  return !std::all_of(entries.begin(), entries.end(), [&](const Path& entry) {
    const std::string name = entry.filename().string();
    if (name == kRowsFolder) return true;
    if (name == kRunSampleFolder || name == kSnapshotFolder || name == kRunCacheFolder)
      return has(kRunLockFile);
    if (name != kCheckpointFolder)
      return names.contains(name) || name == kRunLockFile || is_half_written(entry);
    const std::vector<Path> saved = entries_of(entry);
    return std::all_of(saved.begin(), saved.end(), is_half_written);
  });
}

Path RunFolder::checkpoint() const { return path_ / kCheckpointFolder / kCheckpointName; }

Path RunFolder::samples() const { return path_ / kRunSampleFolder; }

Path RunFolder::snapshots() const { return path_ / kSnapshotFolder; }

Path RunFolder::cache() {
  claim();
  if (!options_.resume) remove_cache();  // the model's files may have changed
  make_folders(path_ / kRunCacheFolder);
  return path_ / kRunCacheFolder;
}

void RunFolder::remove_cache() const {
  remove_files(path_ / kRunCacheFolder, "picture-");
  remove_files(path_ / kRunCacheFolder, "prompt-");
}

Json RunFolder::read_record() const { return read_json_object(path_ / kRunRecordFile); }

RunFolder::Start RunFolder::inspect() const {
  const bool saved = has(Path(kCheckpointFolder) / kCheckpointName);
  const bool finished = (options_.resume || (saved && !options_.overwrite)) && has(kRunRecordFile) &&
                        !has(kRunNewMetricsFile) &&
                        read_record().value(Json::json_pointer("/result/interrupted"), Json()) == false;
  if (options_.resume && finished) return Start::kFinished;
  if (options_.resume && saved) return Start::kFromCheckpoint;
  // A run that failed before its first checkpoint leaves only its metrics.
  if (options_.overwrite || !holds_more_than({kRunMetricsFile})) return Start::kAnew;
  if (options_.resume) {
    // It was killed in the middle of finish().
    if (has(kRunMetricsFile) && has(kRunLockFile) &&
        !holds_more_than({kRunMetricsFile, kBestFolder, kAdapterConfigFile, kAdapterWeightsFile, kLoraFile}))
      return Start::kAnew;
    fail("{}: there is no checkpoint to resume from; give --overwrite to start again in this folder",
         path_.string());
  }
  if (saved && !finished) {
    fail("{}: this holds an unfinished run; give --resume to continue it, or --overwrite to replace it",
         path_.string());
  }
  fail("{}: the folder is not empty; choose another, or give --overwrite to replace its run", path_.string());
}

// The system releases the lock when the process ends, however it does. The file stays: removing it would let
// two processes lock two files.
void RunFolder::lock() {
  const Path file = path_ / kRunLockFile;
  lock_.reset(std::fopen(file.c_str(), "ae"));
  if (!lock_) fail("{}: cannot write: {}", file.string(), std::strerror(errno));
  // The web page holds it for an instant, to see whether the run is under way.
  for (int attempts_left = 5;; --attempts_left) {
    if (flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) == 0) return;
    if (errno != EWOULDBLOCK || attempts_left == 0) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (errno == EWOULDBLOCK) fail("{}: the run is in use by another process", path_.string());
  warn("{}: cannot lock ({}), so nothing keeps a second process out of this run", file.string(),
       std::strerror(errno));
}

void RunFolder::claim() {
  if (lock_) return;
  make_folders(path_);
  lock();
  if (inspect() != start_) fail("{}: another process has written a run here meanwhile", path_.string());
}

void RunFolder::start(std::string metrics) {
  claim();
  if (start_ == Start::kAnew) {
    remove_files(samples(), kStepPrefix);
    remove_files(snapshots(), kStepPrefix);
  }
  for (const Path& folder : {path_, path_ / kCheckpointFolder, path_ / kBestFolder, samples(), snapshots()}) {
    for (const Path& entry : entries_of(folder)) {
      if (is_half_written(entry)) fs::remove(entry);
    }
  }
  make_folders(path_ / kCheckpointFolder);

  const bool replacing = start_ == Start::kAnew && options_.overwrite && holds_more_than({kRunMetricsFile});
  metrics_path_ = path_ / (replacing || has(kRunNewMetricsFile) ? kRunNewMetricsFile : kRunMetricsFile);
  metrics_ = std::move(metrics);
  write_file(metrics_path_, metrics_);
  metrics_file_.open(metrics_path_, std::ios::app);
  if (!metrics_file_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::announce(Json record, const std::string& device) {
  record["device"] = device;
  const std::string text = to_text(record) + "\n";
  const int descriptor = fileno(lock_.get());
  if (ftruncate(descriptor, 0) != 0 || write(descriptor, text.data(), text.size()) < 0)
    fail("{}: cannot write: {}", (path_ / kRunLockFile).string(), std::strerror(errno));
}

void RunFolder::add_metrics(const Json& line) {
  const std::string text = to_text(line) + "\n";
  metrics_ += text;
  metrics_file_ << text << std::flush;
  if (!metrics_file_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::remove_checkpoint() const { fs::remove(checkpoint()); }

void RunFolder::write_best(const AdapterWriter& write, const Json& record) const {
  make_folders(path_ / kBestFolder);
  write_adapter_and_record(path_ / kBestFolder, write, record);
}

void RunFolder::remove_best() const {
  if (!has(Path(kBestFolder) / kRunRecordFile)) return;
  for (const char* file : {kAdapterConfigFile, kAdapterWeightsFile, kLoraFile, kRunRecordFile})
    fs::remove(path_ / kBestFolder / file);
  std::error_code not_empty;
  fs::remove(path_ / kBestFolder, not_empty);
}

void RunFolder::finish(const AdapterWriter& write, const Json& record) {
  write_adapter_and_record(path_, write, record);
  fs::rename(metrics_path_, path_ / kRunMetricsFile);
}

}  // namespace temper
