#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

// The small files of /proc and /sys. Which of them exist, or may be read, varies between systems.
namespace temper {

// The rest of the first line that starts with `key`.
std::optional<std::string> text_after(const Path& file, std::string_view key = "");

// The number after `key` and `skipped` other numbers. Nothing also for "max" and -1, which mean that there is
// no limit.
std::optional<int64_t> number_after(const Path& file, std::string_view key = "", int skipped = 0);

// The number in a file, divided by `per_unit`.
std::optional<double> quantity_in(const Path& file, double per_unit = 1);

// This process's control group (version 1 or 2) and its ancestors. A container may see only the topmost.
std::vector<Path> cgroup_folders(const Path& root, const std::string& controller);

// The running program, with links followed.
Path program_file();

}  // namespace temper
