#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace temper {

// Takes little-endian fields off the front of some bytes. Reading past their end throws.
class ByteReader {
 public:
  // `what` names the bytes in messages.
  ByteReader(std::string_view bytes, const char* what) : rest_(bytes), what_(what) {}

  std::string_view rest() const { return rest_; }
  bool ran_out() const { return ran_out_; }  // whether more bytes were wanted than there are

  bool has_room(uint64_t count, uint64_t item_bytes = 1) {
    if (count <= rest_.size() / item_bytes) return true;
    ran_out_ = true;
    return false;
  }

  std::string_view take(uint64_t count) {
    if (!has_room(count))
      fail("{} is cut short or damaged: wanted {} more bytes, found {}", what_, count, rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    T value{};
    const std::string_view bytes = take(sizeof(T));
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  // Protocol Buffers' form: seven bits a byte, the lowest first.
  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = number<uint8_t>();
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    fail("{} is damaged: a number is longer than 64 bits", what_);
  }

 private:
  std::string_view rest_;
  const char* what_;
  bool ran_out_ = false;
};

}  // namespace temper
