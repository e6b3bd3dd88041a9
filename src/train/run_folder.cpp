#include "train/run_folder.h"

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/json.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";

}  // namespace

RunFolder::RunFolder(Path path, bool overwrite)
    : path_(std::move(path)), metrics_path_(path_ / kMetricsFile) {
  std::error_code ignored;
  if (!fs::exists(path_, ignored)) return;
  if (!fs::is_directory(path_, ignored))
    fail("{}: the output must be a folder, but this is a file", path_.string());
  if (fs::exists(path_ / "config.json", ignored))
    fail("{}: this holds a model; choose another output", path_.string());
  if (!overwrite && !fs::is_empty(path_, ignored)) {
    fail("{}: the folder is not empty; choose another, or give --overwrite to replace its run",
         path_.string());
  }
  if (fs::exists(metrics_path_, ignored)) metrics_path_ += ".new";
}

void RunFolder::start() {
  make_folders(path_);
  metrics_.open(metrics_path_);
  if (!metrics_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::add_metrics(const Json& line) {
  metrics_ << to_text(line) << '\n' << std::flush;
  if (!metrics_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::finish(const Adapter& adapter, const Json& record) {
  write_adapter(path_, adapter);
  write_file(path_ / "run.json", to_text(record, 2) + "\n");
  fs::rename(metrics_path_, path_ / kMetricsFile);
}

}  // namespace temper
