#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/files.h"

namespace temper {

// Bytes that cannot be decompressed or converted. The reader knows the line, and adds it.
class StreamError : public Error {
 public:
  using Error::Error;
};

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  // Up to 64 KiB, valid until the next call. Empty only at the end.
  virtual std::string_view next() = 0;
};

// A file or pipe, decompressed if it is gzip or zstd.
std::unique_ptr<ByteStream> open_stream(const Path& file);

// `start` and then `rest` as UTF-8. An `encoding` that iconv does not know is a UsageError.
std::unique_ptr<ByteStream> convert_stream(std::string_view start, std::unique_ptr<ByteStream> rest,
                                           const std::string& encoding);

}  // namespace temper
