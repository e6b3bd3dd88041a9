#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/json_fwd.h"
#include "data/files/field_names.h"
#include "data/files/read_options.h"
#include "data/files/text_input.h"

// Files to rows, one at a time, so that no reader's memory grows with its file.
namespace temper {

// `line` is where a row starts, or its number in a Parquet file, counted from 1.
class RowSink {
 public:
  virtual ~RowSink() = default;
  virtual void add_row(Json row, int64_t line) = 0;                // an object
  virtual void add_json(std::string_view text, int64_t line) = 0;  // UTF-8, for parse_row()
  virtual void add_plain_text(std::string_view text, int64_t line) = 0;
  // A row that cannot be read, but after which reading can go on. `error` starts with "FILE:LINE: ".
  virtual void add_broken(const std::string& error) = 0;
  // What the reader has assumed about the file, which may be why a row that follows is broken.
  virtual void note_guess(const std::string& /*guess*/) {}
};

// The object that a row's JSON stands for. An Error starts with "FILE:LINE: ".
Json parse_row(std::string_view text, std::string_view file, int64_t line, const ColumnMap& columns);

// Reads a file's rows into `sink`. The format follows from the first bytes and the extension.
void read_rows(const Path& file, const ReadOptions& options, RowSink& sink);

// The path without a final .gz or .zst.
Path uncompressed_name(const Path& file);
std::string extension_of(const Path& file);  // of the uncompressed name, in lower case

// Whether the uncompressed name has the extension of any format that read_rows() takes.
bool has_data_extension(const Path& file);

// Whether the file has the extension of plain text, and holds neither JSON nor a table of known columns.
bool is_document(const Path& file);

}  // namespace temper
