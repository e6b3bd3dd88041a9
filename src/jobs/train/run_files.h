#pragma once

#include <optional>

#include "base/files.h"
#include "run/run_record.h"

// The names in a run folder, and which files under them are Temper's.
namespace temper {

constexpr const char* kRunMetricsFile = "metrics.jsonl";
// The metrics of a run that is to replace another. While they are there, run.json is not that run's.
constexpr const char* kRunNewMetricsFile = "metrics.jsonl.new";
// All else that such a run writes waits here until it is done.
constexpr const char* kRunNewFolder = "new_run";
constexpr const char* kRunLockFile = ".lock";
constexpr const char* kRunCheckpointFolder = "checkpoints";
constexpr const char* kRunSampleFolder = "samples";
constexpr const char* kRunSnapshotFolder = "steps";
constexpr const char* kRunCacheFolder = "cache";

// Each gives those that are in `run`, relative to it.
std::vector<Path> adapter_files(const Path& run);  // the weights come first, and run.json last
std::vector<Path> best_files(const Path& run);
std::vector<Path> step_files(const Path& run);  // samples and snapshots
std::vector<Path> cache_files(const Path& run);

// And the subfolders that this empties.
void remove_from(const Path& run, const std::vector<Path>& files);

// What a write of one of a run's files leaves if the process is killed.
bool is_half_written(const Path& file);

// A file that training in `run` would replace or remove, and that is no part of a run there.
std::optional<Path> foreign_file(const Path& run);

}  // namespace temper
