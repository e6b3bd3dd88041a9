#pragma once

#include "backend/check/family.h"

namespace temper::cases {

// Attention as training runs it: with the segments' offsets, and with q, k and v, like their
// gradients, side by side in one matrix.
struct SegmentsCase {
  std::vector<int32_t> segments;  // their lengths; the last may be 0
  int64_t heads, kv_heads, head_size;
  int64_t longest;
  bool backward = false;
  float soft_cap = 0;
  bool causal = true;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> offsets{0}, begin, end;
    for (const int32_t length : segments) {
      begin.insert(begin.end(), length, offsets.back());
      for (int32_t i = 1; i <= length; ++i) end.push_back(offsets.back() + (causal ? i : length));
      offsets.push_back(offsets.back() + length);
    }
    const int64_t n = offsets.back(), width = heads * head_size, kv_width = kv_heads * head_size;
    Slicer qkv{t.input(n, width + 2 * kv_width)};
    ops::Attention forward{.q = qkv.take(width),
                           .k = qkv.take(kv_width),
                           .v = qkv.take(kv_width),
                           .key_begin = t.integers(begin),
                           .key_end = t.integers(end),
                           .out = t.output(n, width),
                           .log_sum_exp = t.output(kF32, heads, n),
                           .head_size = head_size,
                           .scale = 6 / std::sqrt(static_cast<float>(head_size)),
                           .segments = t.integers(offsets),
                           .longest = longest,
                           .soft_cap = soft_cap,
                           .causal = causal};
    if (!backward) return forward;
    t.compute(forward);
    Slicer grads{t.output(n, width + 2 * kv_width)};
    return ops::AttentionBackward{forward, t.input(n, width), grads.take(width), grads.take(kv_width),
                                  grads.take(kv_width)};
  }
};

}  // namespace temper::cases
