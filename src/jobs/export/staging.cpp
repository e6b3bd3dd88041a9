#include "jobs/export/staging.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <csignal>

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingPrefix = ".temper-export-";

// Folders named .temper-export-PID have only a process id to tell whether their export is alive.
void remove_abandoned_by_id(const Path& destination) {
  for (const std::string& name : names_in(destination)) {
    if (!name.starts_with(kStagingPrefix)) continue;
    pid_t id = 0;
    const char* const end = name.data() + name.size();
    const bool is_id = std::from_chars(name.data() + kStagingPrefix.size(), end, id).ptr == end && id > 0;
    std::error_code ignored;
    if (is_id && kill(id, 0) != 0 && errno == ESRCH) fs::remove_all(destination / name, ignored);
  }
}

}  // namespace

Staging::Staging(const Path& destination) : destination_(destination) {
  std::error_code ignored;
  for (Path path = destination; path.has_relative_path() && !fs::exists(path, ignored);
       path = path.parent_path()) {
    made_.push_back(path);
  }
  make_folders(destination);
  remove_abandoned_temporaries(destination);
  remove_abandoned_by_id(destination);
  temporary_ = make_temporary_folder(destination / fmt::format("{}files", kStagingPrefix));
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(folder(), ignored);
  close(temporary_.descriptor);
  for (const Path& path : made_) fs::remove(path, ignored);  // only if it is empty
}

void Staging::clear() const {
  for (const std::string& name : names_in(folder())) fs::remove_all(folder() / name);
}

void Staging::commit(const std::vector<std::string>& replaced, const std::string& last) const {
  if (std::ranges::count(replaced, last) > 0) fs::remove(destination_ / last);
  for (const std::string& name : replaced) fs::remove_all(destination_ / name);
  for (const std::string& name : names_in(folder())) {
    if (name != last) fs::rename(folder() / name, destination_ / name);
  }
  fs::rename(folder() / last, destination_ / last);
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

}  // namespace temper
