#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/integers.h"

namespace temper {

constexpr int64_t kMaxRowBytes = 16 * kMiB;

class ByteStream;

// A file or pipe, read once from its start, decompressed and less any byte order mark. Lines end with LF,
// CRLF or CR.
class TextInput {
 public:
  explicit TextInput(const Path& file);
  // Text that the caller keeps, and that starts on `line` of `name`.
  TextInput(std::string_view text, std::string name, int64_t line);
  ~TextInput();

  // Before anything is taken: the file is in this encoding, unless it has UTF-8's byte order mark. A name
  // that iconv does not know is a UsageError.
  void convert_from(const std::string& encoding);

  // The bytes that come next: at least 64 KiB of them at the start, and none only at the end.
  std::string_view peek() { return rest_.empty() ? look_ahead(1) : rest_; }
  // As peek(), but at least `bytes` unless the file ends first.
  std::string_view look_ahead(size_t bytes);
  void skip(size_t count);
  // Takes the next line, with its ending. Returns false at the end.
  bool read_line(std::string& line);
  void skip_to_line(int64_t number);

  const std::string& name() const { return name_; }
  int64_t line() const { return line_; }  // of the next byte, from 1

  // Throws if a row that starts on `line` has grown beyond kMaxRowBytes.
  void check_row_size(size_t bytes, int64_t line) const;

 private:
  bool skip_byte_order_mark();

  std::string name_;
  std::unique_ptr<ByteStream> stream_;  // null for text in memory
  std::string buffer_;
  std::string_view rest_;  // the end of buffer_
  bool marked_as_utf8_ = false;
  int64_t line_ = 1;
  char previous_ = '\0';
};

// Throws unless `text` is UTF-8 without a zero byte, which the JSON library would take for its end.
void check_row_bytes(std::string_view text);

}  // namespace temper
