#pragma once

#include "backend/check/case_parts.h"

// Cases of attention and its backward pass.
namespace temper::cases {

struct AttentionCase {
  std::vector<int32_t> segments;  // their lengths
  int64_t heads, kv_heads, head_size;
  bool causal = true;
  int32_t window = 0;
  int32_t cached = 0;   // keys before the first query, which the first segment sees
  int32_t unseen = 0;   // keys after the last query
  float sharpness = 6;  // scores have a standard deviation of a third of this
  bool backward = false;
  float soft_cap = 0;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> begin, end;
    int32_t first = 0, position = cached;
    for (const int32_t length : segments) {
      for (const int32_t last = position + length; position < last; ++position) {
        begin.push_back(window > 0 ? std::max(first, position + 1 - window) : first);
        end.push_back(causal ? position + 1 : last);
      }
      first = position;
    }
    const int64_t n = std::ssize(begin), keys = position + unseen;
    const int64_t width = heads * head_size, kv_width = kv_heads * head_size;
    const auto cache = [&] {
      return t.filled(t.act(), keys, kv_width,
                      [&](int64_t key, int64_t) { return t.random().symmetric(key < position ? 1 : 1e4F); });
    };
    ops::Attention forward{
        t.input(t.act(), n, width), cache(),         cache(),
        t.integers(begin),          t.integers(end), t.output(t.act(), n, width),
        t.output(kF32, heads, n),   head_size,       sharpness / std::sqrt(static_cast<float>(head_size))};
    forward.soft_cap = soft_cap;
    if (!backward) return forward;
    t.compute(forward);
    return ops::AttentionBackward{forward, t.input(t.act(), n, width), t.output(t.act(), n, width),
                                  t.output(t.act(), keys, kv_width), t.output(t.act(), keys, kv_width)};
  }
};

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
    Slicer qkv{t.input(t.act(), n, width + 2 * kv_width)};
    ops::Attention forward{.q = qkv.take(width),
                           .k = qkv.take(kv_width),
                           .v = qkv.take(kv_width),
                           .key_begin = t.integers(begin),
                           .key_end = t.integers(end),
                           .out = t.output(t.act(), n, width),
                           .log_sum_exp = t.output(kF32, heads, n),
                           .head_size = head_size,
                           .scale = 6 / std::sqrt(static_cast<float>(head_size)),
                           .segments = t.integers(offsets),
                           .longest = longest,
                           .soft_cap = soft_cap,
                           .causal = causal};
    if (!backward) return forward;
    t.compute(forward);
    Slicer grads{t.output(t.act(), n, width + 2 * kv_width)};
    return ops::AttentionBackward{forward, t.input(t.act(), n, width), grads.take(width),
                                  grads.take(kv_width), grads.take(kv_width)};
  }
};

}  // namespace temper::cases
