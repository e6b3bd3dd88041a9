#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "data/files/read_options.h"
#include "text/chat/codec.h"
#include "text/chat/example.h"

namespace temper {

struct DatasetOptions {
  int64_t max_length = INT64_MAX;  // tokens; a longer row keeps its first max_length
  ReadOptions read;
  bool held_out = false;        // of a folder with splits, read the validation files, or else the test files
  int threads = 0;              // 0 is one for each core; no result depends on it
  int64_t piece_length = 2048;  // plain text is divided into pieces of this length, or of max_length if less
};

// For --max-length, which is `wanted`. Without it, rows are whole up to the model's context; asking for more
// than that gets a warning.
DatasetOptions dataset_options(std::optional<int64_t> wanted, std::optional<int64_t> context,
                               const ReadOptions& read, bool held_out = false, int threads = 0);

struct Dataset {
  struct Source {
    Path file;
    size_t end;  // its examples stop before this one
  };

  std::vector<Example> examples;  // in the files' order; each has a target
  std::vector<Source> sources;
  std::string shapes;                        // their names
  std::optional<std::string> shared_system;  // the system message, if every row starts with the same
  bool system_is_developers = false;         // in every row, that message has the role "developer"
  std::string shared_kwargs;  // the chat_template_kwargs that every chat has, as JSON; may be empty
  int64_t rows_thinking = 0, rows_not_thinking = 0;  // by Example::thinking
  int64_t rows_read = 0;                             // including those counted below
  int64_t rows_cut = 0;                              // that lost a target
  int64_t rows_without_targets = 0;                  // dropped
  int64_t rows_skipped = 0;                          // broken
  int64_t rows_with_empty_prompt = 0;
  int64_t rows_spelling_special_tokens = 0;
  int64_t targets = 0;  // including those that were cut off
  int64_t targets_cut = 0;
  int64_t length_needed = 0;  // the least max_length that loses no target

  double share_cut() const { return static_cast<double>(targets_cut) / static_cast<double>(targets); }
};

// Reads a file or a folder, as docs/data.md describes. A broken row is an Error "FILE:LINE: ...", and so is
// data without targets. Whatever is cut, divided, dropped, skipped or not used gets a line that says so.
Dataset load_dataset(const Path& data, const TextCodec& codec, const DatasetOptions& options);

// One line, with the counts above.
std::string describe(const Dataset& dataset);

}  // namespace temper
