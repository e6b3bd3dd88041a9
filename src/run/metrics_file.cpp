#include "run/run_folder.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/json.h"
#include "base/log.h"

namespace temper {
namespace {

// A line that a kill cut short, or that is damaged, is left out.
std::string lines_up_to(const Path& path, int64_t last_step) {
  std::string kept;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const Json metrics = Json::parse(line, nullptr, false);
    if (metrics.contains("step") && metrics.at("step").is_number() && metrics.at("step") <= last_step)
      kept += line + "\n";
  }
  return kept;
}

}  // namespace

MetricsFile::MetricsFile(Path path, int64_t steps) : path_(std::move(path)) {
  const std::string kept = steps > 0 ? lines_up_to(path_, steps) : "";
  if (const int64_t missing = steps - std::ranges::count(kept, '\n'); missing > 0)
    warn("{}: the lines of {} earlier steps are gone", path_, missing);
  write_file(path_, kept);
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (!file_) fail_on(path_, "write");
}

void MetricsFile::add(const Json& line) {
  if (std::fputs((to_text(line) + "\n").c_str(), file_.get()) == EOF || std::fflush(file_.get()) != 0)
    fail_on(path_, "write");
}

void MetricsFile::sync() {
  if (fsync(fileno(file_.get())) != 0) fail_on(path_, "write");
}

}  // namespace temper
