#include "system/system_files.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/strings.h"

namespace temper {

std::optional<std::string> text_after(const Path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return std::nullopt;
}

std::optional<int64_t> number_after(const Path& file, std::string_view key, int skipped) {
  std::istringstream stream(text_after(file, key).value_or(""));
  int64_t number = -1;
  for (int i = 0; i <= skipped; ++i) stream >> number;
  return stream && number >= 0 ? std::optional(number) : std::nullopt;
}

std::optional<double> quantity_in(const Path& file, double per_unit) {
  const auto number = number_after(file);
  return number ? std::optional(static_cast<double>(*number) / per_unit) : std::nullopt;
}

std::vector<Path> cgroup_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(stream, id, ':') &&
                                           std::getline(stream, controllers, ':') &&
                                           std::getline(stream, group);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && std::ranges::count(split(controllers, ','), controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (is_version_2 ? "" : controller));
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace temper
