#pragma once

#include <cstdint>

// Eight small codes at a time, one in each byte of a 64-bit word.
namespace temper {

constexpr uint64_t in_each_byte(uint64_t byte) { return byte * 0x0101010101010101U; }

// Byte i gets the i-th field of kBits bits. Bits above the eighth field are ignored.
template <int kBits>
constexpr uint64_t spread_to_bytes(uint64_t fields) {
  constexpr uint64_t kFour = (uint64_t{1} << 4 * kBits) - 1;
  constexpr uint64_t kTwos = ((uint64_t{1} << 2 * kBits) - 1) * 0x0000000100000001U;
  constexpr uint64_t kOnes = ((uint64_t{1} << kBits) - 1) * 0x0001000100010001U;
  fields = (fields & kFour) | (fields >> 4 * kBits & kFour) << 32;
  fields = (fields & kTwos) | (fields >> 2 * kBits & kTwos) << 16;
  return (fields & kOnes) | (fields >> kBits & kOnes) << 8;
}

}  // namespace temper
