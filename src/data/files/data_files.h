#pragma once

#include <vector>

#include "base/files.h"

namespace temper {

// The files that DATA stands for, in the order of their names. A file stands for itself, as `train`.
struct DataFiles {
  std::vector<Path> train;
  std::vector<Path> valid, test;  // those of a folder that are named so
  std::vector<Path> other;        // not data
};

// Fails unless there is a file to train on, or with `held_out`, a file of any split. A file of data in a
// format that cannot be read is listed with its split, for read_rows() to refuse.
DataFiles find_data_files(const Path& data, bool held_out = false);

// A folder's files at any depth, sorted. Those whose name or folder starts with a dot are left out.
std::vector<Path> visible_files(const Path& folder);

}  // namespace temper
