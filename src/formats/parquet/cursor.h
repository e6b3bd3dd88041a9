#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

#include "base/byte_reader.h"

namespace temper::parquet {

static_assert(std::endian::native == std::endian::little);

template <class T>
T load(std::string_view bytes) {
  return ByteReader(bytes, "a value").number<T>();
}

// Every byte of a file is reached through one of these, so no size that the file states is taken on trust.
class Cursor : public ByteReader {
 public:
  explicit Cursor(std::string_view bytes = {}) : ByteReader(bytes, "the data") {}

  std::string_view take_up_to(uint64_t count) { return take(std::min<uint64_t>(count, rest().size())); }

  // Bytes that follow their 32-bit length.
  std::string_view take_sized() { return take(number<uint32_t>()); }

  uint8_t byte() { return number<uint8_t>(); }

  int64_t zigzag() {
    const uint64_t value = varint();
    return static_cast<int64_t>((value >> 1) ^ (0 - (value & 1)));
  }
};

}  // namespace temper::parquet
