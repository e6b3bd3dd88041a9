#pragma once

#include "ops/attention.h"

#define TEMPER_CACHED_ATTENTION_OPS(X) X(CachedAttention)

namespace temper::ops {

// As Attention, for few queries and many keys, with each query's range anywhere in the cache. What is
// launched depends on no range, so it can be replayed as they grow.
struct CachedAttention {
  static constexpr OpInfo kInfo{"cached_attention", kHeavy};
  Tensor q;
  Tensor keys;
  Tensor values;
  Tensor key_begin;
  Tensor key_end;
  Tensor out;
  int64_t head_size = 0;
  float scale = 1;
  float soft_cap = 0;
  int64_t most_keys = 0;  // as in Attention

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return keys.cols / head_size; }
  Operands operands() {
    return {{"q", &q},
            {"keys", &keys},
            {"values", &values},
            {"key_begin", &key_begin},
            {"key_end", &key_end},
            {"out", &out, kWrite}};
  }
  void check(const ShapeCheck& c) const {
    check_head_groups(c, q, keys, head_size);
    c.want(values, c.act, keys);
    check_ranges(c, *this);
  }
  Cost cost(const ReadIntegers& read) const {
    return attention_cost(q, keys, read(key_begin), read(key_end), 2);
  }
};

}  // namespace temper::ops
