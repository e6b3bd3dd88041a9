#include "run/run_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/error.h"
#include "base/json.h"
#include "checkpoints/adapter.h"
#include "text/files/tokenizer_files.h"

namespace temper {
namespace {

constexpr uintmax_t kMostRecordBytes = 4 * kMiB;
constexpr std::array kAdapterFiles{kAdapterWeightsFile, kAdapterConfigFile, kLoraFile, kRunRecordFile};

void add_matching(const Path& run, const Path& folder, const char* pattern, std::vector<Path>& files) {
  for (const Path& entry : entries_of(run / folder)) {
    if (fnmatch(pattern, entry.filename().c_str(), 0) == 0) files.push_back(folder / entry.filename());
  }
}

bool is_blank(const Path& file) {
  std::error_code ignored;
  return fs::file_size(file, ignored) == 0;
}

// Whether the first JSON value in the file is an object with these keys.
bool starts_with_keys(const Path& file, std::initializer_list<const char*> keys) {
  if (!is_file(file)) return false;
  std::string text(std::min<uintmax_t>(fs::file_size(file), kMostRecordBytes), ' ');
  std::ifstream(file).read(text.data(), std::ssize(text));
  if (!text.starts_with("{\n")) text.resize(std::min(text.find('\n'), text.size()));  // not indented
  try {
    const Json value = parse_json(text, file.string());
    return std::ranges::all_of(keys, [&](const char* key) { return value.contains(key); });
  } catch (const Error&) {
    return false;
  }
}

// A record, the note in the lock's file, or metrics.
bool is_written_by_temper(const Path& file) {
  return starts_with_keys(file, {"format_version", "temper_version"}) ||
         starts_with_keys(file, {"step", "loss", "grad_norm", "lr", "tokens_per_s", "tokens", "targets"});
}

}  // namespace

bool is_run(const Path& folder) { return path_exists(folder / kRunRecordFile); }

std::vector<Path> adapter_files(const Path& run) {
  std::vector<Path> files(kAdapterFiles.begin(), kAdapterFiles.end());
  for (const char* name : kTokenizerFiles) files.push_back(Path(kRunTokenizerFolder) / name);
  std::erase_if(files, [&](const Path& file) { return !is_present(run / file); });
  return files;
}

std::vector<Path> best_files(const Path& run) {
  std::vector<Path> files = adapter_files(run / kRunBestFolder);
  for (Path& file : files) file = kRunBestFolder / file;
  return files;
}

std::vector<Path> step_files(const Path& run) {
  std::vector<Path> files;
  add_matching(run, kRunSampleFolder, "step_[0-9]*_[0-9]*.png", files);
  add_matching(run, kRunSnapshotFolder, "step_[0-9]*.safetensors", files);
  return files;
}

std::vector<Path> cache_files(const Path& run) {
  std::vector<Path> files;
  add_matching(run, kRunCacheFolder, "picture-*.safetensors*", files);
  add_matching(run, kRunCacheFolder, "prompt-*.safetensors*", files);
  return files;
}

void remove_from(const Path& run, const std::vector<Path>& files) {
  for (const Path& file : files) {
    fs::remove(run / file);
    std::error_code not_empty;
    if (file.has_parent_path()) fs::remove(run / file.parent_path(), not_empty);
  }
}

bool is_half_written(const Path& file) {
  const std::string name = file.filename().string();
  const auto starts_name = [&](const char* start) { return name.starts_with(start); };
  return AtomicFile::is_temporary(file) &&
         (std::ranges::any_of(kAdapterFiles, starts_name) ||
          std::ranges::any_of(std::array{kRunMetricsFile, "last.safetensors", "step_"}, starts_name));
}

std::optional<Path> foreign_file(const Path& run) {
  for (const char* name : {kRunBestFolder, kRunCheckpointFolder, kRunNewFolder}) {
    if (is_present(run / name) && !is_folder(run / name)) return run / name;
    if (is_present(run / name / kRunLockFile)) return run / name;  // a run of its own
  }

  // Records and metrics show which program wrote them, and so the folder's other files.
  bool is_ours = false;
  for (const Path& name :
       {Path(kRunRecordFile), Path(kRunBestFolder) / kRunRecordFile, Path(kRunNewFolder) / kRunRecordFile,
        Path(kRunLockFile), Path(kRunMetricsFile), Path(kRunNewMetricsFile)}) {
    Path file = run / name;
    if (!is_present(file) || is_blank(file)) continue;
    if (!is_written_by_temper(file)) return file;
    is_ours = true;
  }
  if (is_ours) return std::nullopt;

  for (const Path& folder : {run, run / kRunNewFolder}) {
    for (const auto& files : {adapter_files(folder), best_files(folder), step_files(folder)}) {
      if (!files.empty()) return folder / files.front();
    }
  }
  return is_present(run / kRunCheckpointFile) ? std::optional(run / kRunCheckpointFile) : std::nullopt;
}

}  // namespace temper
