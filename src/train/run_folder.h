#pragma once

#include <fstream>

#include "base/files.h"
#include "base/json_fwd.h"
#include "models/adapter.h"

namespace temper {

constexpr int kRunFormatVersion = 1;

// What a training run leaves behind; docs/training.md describes the files.
class RunFolder {
 public:
  // Throws unless a run may be written there. Nothing is touched yet.
  RunFolder(Path path, bool overwrite);

  // The files of an earlier run stay as they are until finish().
  void start();
  void add_metrics(const Json& line);
  void finish(const Adapter& adapter, const Json& record);

 private:
  Path path_;
  Path metrics_path_;
  std::ofstream metrics_;
};

}  // namespace temper
