#include "quant/moment_code.h"

#include <algorithm>
#include <limits>

#include "quant/quantize.h"

namespace temper {
namespace {

MomentCode make_code(const std::array<float, 256>& values) {
  MomentCode code{values, {-std::numeric_limits<float>::infinity()}};
  for (size_t i = 1; i < values.size(); ++i)
    code.floors[i] = values[i] == 0 ? 0 : (values[i - 1] + values[i]) / 2;
  return code;
}

}  // namespace

// The searches take each step together, so that none waits for its own last one.
void MomentCode::encode(const float* from, uint8_t* to, int64_t count) const {
  std::fill_n(to, count, 0);
  for (unsigned step = 128; step > 0; step /= 2) {
    for (int64_t i = 0; i < count; ++i) to[i] += step & -unsigned{from[i] >= floors[to[i] + step]};
  }
}

const MomentCode& moment_code(bool is_signed) {
  static const MomentCode kSigned = make_code(dynamic_code_values(true));
  static const MomentCode kUnsigned = make_code(dynamic_code_values(false));
  return is_signed ? kSigned : kUnsigned;
}

}  // namespace temper
