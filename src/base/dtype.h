#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace temper {

enum class DType { kF32, kF16, kBF16, kI32 };

constexpr int64_t size_of(DType type) { return type == DType::kF16 || type == DType::kBF16 ? 2 : 4; }
std::string_view name_of(DType type);  // "f32", "f16", "bf16", "i32"

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float f16_to_float(uint16_t bits);

// Converts `count` values: any type to itself, or a floating-point type to f32 or bf16.
// Neither pointer needs to be aligned.
void convert(DType from_type, const void* from, DType to_type, void* to, int64_t count);

}  // namespace temper
