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

  void encode(const float* from, uint8_t* to, int64_t count) const;
};

// Signed for the first moment, and not for the second.
const MomentCode& moment_code(bool is_signed);

}  // namespace temper
