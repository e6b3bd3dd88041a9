#include "ops/attention.h"

#include <algorithm>

namespace temper::ops {

Cost attention_cost(const Tensor& q, const Tensor& keys, std::vector<int32_t> key_begin,
                    std::vector<int32_t> key_end, int products) {
  // Sorting the bounds apart changes neither how many keys the ranges cover nor how often.
  std::ranges::sort(key_begin);
  std::ranges::sort(key_end);
  int64_t pairs = 0, seen_keys = 0;
  for (size_t i = 0; i < key_end.size(); ++i) {
    pairs += key_end[i] - key_begin[i];
    seen_keys += key_end[i] - std::max(key_begin[i], i == 0 ? 0 : key_end[i - 1]);
  }
  return {2.0 * products * static_cast<double>(pairs * q.cols), 2 * unused_bytes(keys, seen_keys)};
}

}  // namespace temper::ops
