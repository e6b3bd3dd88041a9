#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file_chunks.h"
#include "base/integers.h"

namespace temper {

constexpr int64_t kMaxRowBytes = 16 * kMiB;

// A file or pipe, read once from its start, less any byte order mark. Lines end with LF, CRLF or CR.
class TextInput {
 public:
  explicit TextInput(const Path& file);

  // The bytes that come next: up to 64 KiB of them at the start, and none only at the end.
  std::string_view peek();
  void skip(size_t count);
  // Takes the next line, with its ending. Returns false at the end.
  bool read_line(std::string& line);

  const std::string& name() const { return name_; }
  int64_t line() const { return line_; }  // of the next byte, from 1

  // Throws if a row that starts on `line` has grown beyond kMaxRowBytes.
  void check_row_size(size_t bytes, int64_t line) const;

 private:
  std::string name_;
  File stream_;
  std::vector<char> buffer_;
  std::string_view rest_;
  int64_t line_ = 1;
  char previous_ = '\0';
};

// Without spaces, tabs and line endings at either end.
std::string_view trim_blanks(std::string_view text);
std::string ascii_lower(std::string_view text);

// Throws unless `text` is UTF-8 without a zero byte, which the JSON library would take for its end.
void check_row_bytes(std::string_view text);

}  // namespace temper
