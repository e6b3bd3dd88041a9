#include "quant/dtype.h"

#include <cmath>

#include "base/error.h"

namespace temper {
namespace {

template <class From, class To, class Function>
void convert_each(const void* from, void* to, int64_t count, Function function) {
  for (int64_t i = 0; i < count; ++i) {
    const To result = function(value_at<From>(from, i));
    std::memcpy(static_cast<char*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

}  // namespace

float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | magnitude);
  // No subnormal f32 is made on the way, as processors are slow with those.
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(bits & 0x3ffU) * 0x1p-24F);
  return std::bit_cast<float>(sign | ((bits & 0x7c00U) == 0 ? subnormal : magnitude + ((127U - 15U) << 23)));
}

uint16_t float_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const float magnitude = std::abs(value);
  if (!(magnitude < 65520)) return static_cast<uint16_t>(sign | (std::isnan(value) ? 0x7e00U : 0x7c00U));
  if (magnitude < 0x1p-14F) return static_cast<uint16_t>(sign | std::lrint(magnitude * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127U - 15U) << 23);
  return static_cast<uint16_t>(sign | ((bits + 0xfffU + ((bits >> 13) & 1U)) >> 13));
}

float e4m3_to_float(uint8_t bits) {
  // With its fields moved to an f16's, the number is 2^8 times too small.
  return is_e4m3_nan(bits) ? NAN : f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 0x1p8F;
}

void convert(DType from_type, const void* from, DType to_type, void* to, int64_t count) {
  using enum DType;
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
  } else if (from_type == kBF16 && to_type == kF32) {
    convert_each<uint16_t, float>(from, to, count, [](uint16_t x) { return bf16_to_float(x); });
  } else if (from_type == kF16 && to_type == kF32) {
    convert_each<uint16_t, float>(from, to, count, [](uint16_t x) { return f16_to_float(x); });
  } else if (from_type == kF32 && to_type == kBF16) {
    convert_each<float, uint16_t>(from, to, count, [](float x) { return float_to_bf16(x); });
  } else {
    TEMPER_ASSERT(from_type == kF16 && to_type == kBF16);
    convert_each<uint16_t, uint16_t>(from, to, count,
                                     [](uint16_t x) { return float_to_bf16(f16_to_float(x)); });
  }
}

}  // namespace temper
