#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace temper {

// The types from kNF4 on are quantised, as quant/quantized.h lays out. Those from kQ80 on are GGUF's.
enum class DType {
  kF32,
  kF16,
  kBF16,
  kI32,
  kU8,
  kI8,
  kNF4,
  kNF4Single,
  kInt8,
  kQ80,
  kQ40,
  kQ50,
  kQ4K,
  kQ5K,
  kQ6K
};

constexpr bool is_float(DType type) { return type <= DType::kBF16; }
constexpr bool is_quantized(DType type) { return type >= DType::kNF4; }
constexpr bool is_gguf_type(DType type) { return type >= DType::kQ80; }

// Of one element of a type that is not quantised.
constexpr int64_t size_of(DType type) {
  if (type == DType::kF32 || type == DType::kI32) return 4;
  return is_float(type) ? 2 : 1;
}

std::string_view name_of(DType type);  // "f32", "bf16", "nf4", ...

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float f16_to_float(uint16_t bits);
uint16_t float_to_f16(float value);  // to nearest, ties to even

// Converts `count` values: any type to itself, or a floating-point type to f32 or bf16.
// Neither pointer needs to be aligned.
void convert(DType from_type, const void* from, DType to_type, void* to, int64_t count);

}  // namespace temper
