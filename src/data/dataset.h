#pragma once

#include <cstdint>
#include <vector>

#include "base/files.h"
#include "text/codec.h"
#include "text/example.h"

namespace temper {

struct DatasetOptions {
  int64_t max_length = 2048;  // tokens; a longer row keeps its first max_length
};

struct Dataset {
  std::vector<Example> examples;  // in the file's order; each has a target
  int64_t rows_read = 0;
  int64_t rows_cut = 0;
  int64_t rows_without_targets = 0;  // dropped
};

// Reads JSON Lines of {"text": ...} or {"messages": [...], "tools": [...]} rows. A broken row is an Error
// "FILE:LINE: ...", and so is a file without targets. Cut rows, dropped rows and unused keys get a warning
// each.
Dataset load_dataset(const Path& file, const TextCodec& codec, const DatasetOptions& options);

}  // namespace temper
