#include "quant/quantize.h"

#include <cmath>

#include "base/error.h"

namespace temper {

void round_stochastically(DType type, std::span<float> values, Random random) {
  TEMPER_ASSERT(type == DType::kF16 || type == DType::kBF16);
  const bool f16 = type == DType::kF16;
  const uint32_t dropped = f16 ? 0x1fffU : 0xffffU;  // of f32's mantissa
  const float largest = f16 ? 65504 : 0x1.fep127F;
  for (float& value : values) {
    const uint32_t noise = static_cast<uint32_t>(random.next()) & dropped;
    const float magnitude = std::abs(value);
    if (f16 && magnitude < 0x1p-14F) {
      // Subnormals are 2^-24 apart: this is in fixed point, with the 13 dropped bits as its fraction.
      const uint32_t fixed = (static_cast<uint32_t>(magnitude * 0x1p37F) + noise) & ~dropped;
      value = std::copysign(static_cast<float>(fixed) * 0x1p-37F, value);
    } else if (magnitude < largest) {
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + noise) & ~dropped);
    }
  }
}

}  // namespace temper
