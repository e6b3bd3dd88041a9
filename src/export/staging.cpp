#include "export/staging.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingPrefix = ".temper-export-";

}  // namespace

Staging::Staging(const Path& destination)
    : destination_(destination), folder_(destination / fmt::format("{}{}", kStagingPrefix, getpid())) {
  std::error_code ignored;
  for (Path path = destination; path.has_relative_path() && !fs::exists(path, ignored);
       path = path.parent_path()) {
    made_.push_back(path);
  }
  make_folders(destination);
  fs::remove_all(folder_, ignored);  // in a container, a killed export had the same process id
  make_folders(folder_);
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  for (const Path& path : made_) fs::remove(path, ignored);  // only if it is empty
}

void Staging::clear() const {
  for (const std::string& name : names_in(folder_)) fs::remove_all(folder_ / name);
}

void Staging::commit(const std::vector<std::string>& replaced, const std::string& last) const {
  if (std::ranges::count(replaced, last) > 0) fs::remove(destination_ / last);
  for (const std::string& name : replaced) fs::remove_all(destination_ / name);
  for (const std::string& name : names_in(folder_)) {
    if (name != last) fs::rename(folder_ / name, destination_ / name);
  }
  fs::rename(folder_ / last, destination_ / last);
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

}  // namespace temper
