#pragma once

#include <array>
#include <cstdint>

namespace temper {

// How 8-bit AdamW stores a moment, once it is divided by its block's scale.
struct MomentCode {
  std::array<float, 256> values;
  // The least number that gets each code. Numbers go to the nearest value, except that no negative one
  // becomes 0: that is how bitsandbytes keeps the first moment's sign.
  std::array<float, 256> floors;

  uint8_t encode(float x) const {
    unsigned code = 0;
    for (unsigned step = 128; step > 0; step /= 2) code += step * unsigned{x >= floors[code + step]};
    return static_cast<uint8_t>(code);
  }
};

// Signed for the first moment, and not for the second.
const MomentCode& moment_code(bool is_signed);

}  // namespace temper
