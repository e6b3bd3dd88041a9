#include "jobs/export/staging.h"

#include <unistd.h>

#include <algorithm>

namespace temper {

Staging::Staging(const Path& destination) : destination_(destination) {
  for (Path path = destination; path.has_relative_path() && !path_exists(path); path = path.parent_path())
    made_.push_back(path);
  make_folders(destination);
  remove_abandoned_temporaries(destination);
  temporary_ = make_temporary_folder(destination / ".temper-export-files");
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
