#pragma once

#include <optional>
#include <vector>

#include "base/files.h"

// The names in a run folder, and which files under them are Temper's.
namespace temper {

constexpr const char* kRunRecordFile = "run.json";
constexpr const char* kRunBestFolder = "best";
constexpr const char* kRunCheckpointFile = "checkpoints/last.safetensors";
// Only in a run that started from an adapter with a tokenizer of its own.
constexpr const char* kRunTokenizerFolder = "tokenizer";
constexpr const char* kRunMetricsFile = "metrics.jsonl";
// The metrics of a run that is to replace another. While this file exists, run.json is still the old run's.
constexpr const char* kRunNewMetricsFile = "metrics.jsonl.new";
// The replacing run's other files wait here until it is done.
constexpr const char* kRunNewFolder = "new_run";
constexpr const char* kRunLockFile = ".lock";
constexpr const char* kRunCheckpointFolder = "checkpoints";
constexpr const char* kRunSampleFolder = "samples";
constexpr const char* kRunSnapshotFolder = "steps";
constexpr const char* kRunCacheFolder = "cache";

bool is_run(const Path& folder);  // whether it has a record

// The files of each kind that are in `run`, relative to it.
std::vector<Path> adapter_files(const Path& run);  // the weights come first, and run.json last
std::vector<Path> best_files(const Path& run);
std::vector<Path> step_files(const Path& run);  // samples and snapshots
std::vector<Path> cache_files(const Path& run);

// Also removes the subfolders that become empty.
void remove_from(const Path& run, const std::vector<Path>& files);

// Whether `file` is the temporary that a killed process has left of one of a run's files.
bool is_half_written(const Path& file);

// A file that training in `run` would replace or remove, and that is no part of a run there.
std::optional<Path> foreign_file(const Path& run);

}  // namespace temper
