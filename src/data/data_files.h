#pragma once

#include <vector>

#include "base/files.h"

namespace temper {

// The files that DATA stands for, in the order of their names. A file stands for itself, as `train`.
struct DataFiles {
  std::vector<Path> train;
  // Empty unless the folder has a file named as a training split, and others named as these.
  std::vector<Path> valid, test;
  std::vector<Path> other;  // not data
};

DataFiles find_data_files(const Path& data);

// At any depth, by name. Those whose name or folder starts with a dot are left out.
std::vector<Path> visible_files(const Path& folder);

}  // namespace temper
