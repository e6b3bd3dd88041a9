#pragma once

#include "backend/check/family.h"

namespace temper::cases {

struct AttentionCase {
  std::vector<int32_t> segments;  // their lengths; the last may be 0
  int64_t heads, kv_heads, head_size;
  // Unless this is 0, attention is as training runs it: with the segments' offsets, and with q, k and v, like
  // their gradients, side by side in one matrix.
  int64_t longest = 0;
  bool backward = false;
  float soft_cap = 0;
  bool causal = true;
  int32_t window = 0;
  int32_t cached = 0;   // keys before the first query, which the first segment sees
  int32_t unseen = 0;   // keys after the last query
  float sharpness = 6;  // scores have a standard deviation of a third of this

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> offsets{0}, begin, end;
    int32_t position = cached;
    for (const int32_t length : segments) {
      for (const int32_t last = position + length; position < last; ++position) {
        begin.push_back(window > 0 ? std::max(offsets.back(), position + 1 - window) : offsets.back());
        end.push_back(causal ? position + 1 : last);
      }
      offsets.push_back(position);
    }
    const int64_t n = std::ssize(begin), keys = position + unseen;
    const int64_t width = heads * head_size, kv_width = kv_heads * head_size;
    const auto cache = [&] {
      return t.filled(t.act(), keys, kv_width,
                      [&](int64_t key, int64_t) { return t.random().symmetric(key < position ? 1 : 1e4F); });
    };
    const bool sliced = longest > 0;
    Slicer qkv{sliced ? t.input(n, width + 2 * kv_width) : Tensor()};
    ops::Attention forward{.q = sliced ? qkv.take(width) : t.input(n, width),
                           .k = sliced ? qkv.take(kv_width) : cache(),
                           .v = sliced ? qkv.take(kv_width) : cache(),
                           .key_begin = t.integers(begin),
                           .key_end = t.integers(end),
                           .out = t.output(n, width),
                           .log_sum_exp = t.output(kF32, heads, n),
                           .head_size = head_size,
                           .scale = sharpness / std::sqrt(static_cast<float>(head_size)),
                           .segments = sliced ? t.integers(offsets) : Tensor(),
                           .longest = longest,
                           .soft_cap = soft_cap,
                           .causal = causal || !sliced,
                           .window = sliced ? window : 0};
    if (!backward) return forward;
    t.compute(forward);
    Slicer grads{sliced ? t.output(n, width + 2 * kv_width) : Tensor()};
    const auto grad = [&](int64_t rows, int64_t cols) {
      return sliced ? grads.take(cols) : t.output(rows, cols);
    };
    return ops::AttentionBackward{forward, t.input(n, width), grad(n, width), grad(keys, kv_width),
                                  grad(keys, kv_width)};
  }
};

}  // namespace temper::cases
