#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "formats/parquet/metadata.h"

// Decoders give one value at a time, so a count that a file states never sizes anything.
namespace temper::parquet {

// Small numbers as a mix of repeats and bit-packed runs: levels, dictionary indices and booleans.
class RunDecoder {
 public:
  RunDecoder() = default;
  RunDecoder(std::string_view bytes, int bits);

  uint32_t next();

 private:
  Cursor in_;
  int bits_ = 0;
  uint64_t count_ = 0, done_ = 0;  // of the current run
  bool is_packed_ = false;
  std::string_view packed_;
  uint32_t repeated_ = 0;
};

// Views a dictionary page.
class Dictionary {
 public:
  Dictionary() = default;
  Dictionary(std::string_view page, int64_t count, const Field& field);

  std::string_view at(uint32_t index) const;

 private:
  std::string_view page_;
  int64_t count_ = 0, width_ = 0;
  std::vector<uint32_t> offsets_;  // of values that differ in length
};

// Gives a page's next value that is not null, valid until the next call. Whatever the encoding, a number is
// its little-endian bytes, a boolean one byte, and a string has no length before it.
using ValueDecoder = std::function<std::string_view()>;

// The result views `bytes` and `dictionary`.
ValueDecoder value_decoder(Encoding encoding, std::string_view bytes, const Field& field,
                           const Dictionary& dictionary);

}  // namespace temper::parquet
