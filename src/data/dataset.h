#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "data/read_options.h"
#include "text/codec.h"
#include "text/example.h"

namespace temper {

struct DatasetOptions {
  int64_t max_length = 2048;  // tokens; a longer row keeps its first max_length, but plain text is divided
  ReadOptions read;
  bool held_out = false;  // of a folder with splits, read the validation files, or else the test files
};

struct Dataset {
  struct Source {
    Path file;
    size_t end;  // its examples stop before this one
  };

  std::vector<Example> examples;  // in the files' order; each has a target
  std::vector<Source> sources;
  std::string shapes;                        // their names
  std::optional<std::string> shared_system;  // the system message, if every row starts with the same
  int64_t rows_read = 0;                     // including those counted below
  int64_t rows_cut = 0;
  int64_t rows_without_targets = 0;  // dropped
  int64_t rows_skipped = 0;          // broken
};

// Reads a file or a folder, as docs/data.md describes. A broken row is an Error "FILE:LINE: ...", and so is
// data without targets. Whatever is cut, divided, dropped, skipped or not used gets a line that says so.
Dataset load_dataset(const Path& data, const TextCodec& codec, const DatasetOptions& options);

// One line, with the counts above.
std::string describe(const Dataset& dataset);

}  // namespace temper
