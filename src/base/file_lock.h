#pragma once

#include <string_view>

#include "base/files.h"

namespace temper {

// An exclusive flock on `file`, which is made if need be. The system releases it when its process dies.
class FileLock {
 public:
  // Blocks until the lock is free. A wait is logged as one for `holder`, unless `holder` is empty.
  explicit FileLock(const Path& file, std::string_view holder = "");
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  int descriptor_ = -1;
};

}  // namespace temper
