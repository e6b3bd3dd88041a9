#pragma once

#include <array>
#include <cstdint>

// Eight small codes at a time, one in each byte of a 64-bit word.
namespace temper {

using CodeBytes = std::array<uint64_t, 4>;  // 32 codes

constexpr uint64_t in_each_byte(uint64_t byte) { return byte * 0x0101010101010101U; }

// In each byte, the `bits` bits from `shift` on.
constexpr uint64_t field_of_bytes(uint64_t bytes, int shift, int bits) {
  return bytes >> shift & in_each_byte((1U << bits) - 1);
}

// Byte i gets the i-th field of `bits` bits. Bits above the eighth field are ignored.
constexpr uint64_t spread_to_bytes(uint64_t fields, int bits) {
  if (bits == 1)
    return field_of_bytes((in_each_byte(fields & 255) & 0x8040201008040201U) + in_each_byte(127), 7, 1);
  const uint64_t four = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t twos = ((uint64_t{1} << 2 * bits) - 1) * 0x0000000100000001U;
  const uint64_t ones = ((uint64_t{1} << bits) - 1) * 0x0001000100010001U;
  fields = (fields & four) | (fields >> 4 * bits & four) << 32;
  fields = (fields & twos) | (fields >> 2 * bits & twos) << 16;
  return (fields & ones) | (fields >> bits & ones) << 8;
}

// The inverse of spread_to_bytes(bits, 1).
constexpr uint8_t gather_bits(uint64_t ones) {
  return static_cast<uint8_t>(ones * 0x0102040810204080U >> 56);
}

// Each byte, which is below 128, less `zero`, as a signed byte.
constexpr uint64_t centred_bytes(uint64_t bytes, int zero) {
  return ((bytes | in_each_byte(128)) - in_each_byte(zero)) ^ in_each_byte(128);
}

}  // namespace temper
