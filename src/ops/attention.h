#pragma once

#include "ops/heads.h"

#define TEMPER_ATTENTION_OPS(X) X(Attention) X(AttentionBackward) X(AddSinks) X(CachedAttention)

namespace temper::ops {

// The cost of `products` matrix products over the pairs of a query and a key that it sees.
Cost attention_cost(const Tensor& q, const Tensor& keys, std::vector<int32_t> key_begin,
                    std::vector<int32_t> key_end, int products);

// out = softmax(cap(scale * q k^T)) v in each head, where query i sees keys key_begin[i] to key_end[i] - 1.
// That range is never empty, and neither bound decreases as i grows. Causal masks, packed segments, windows
// and KV caches are all such ranges. Consecutive query heads share a KV head.
struct Attention {
  static constexpr OpInfo kInfo{"attention", kHeavy};
  Tensor q;            // act [n, heads * head_size]
  Tensor k;            // act [keys, kv_heads * head_size]
  Tensor v;            // like k
  Tensor key_begin;    // i32 [1, n]
  Tensor key_end;      // i32 [1, n]
  Tensor out;          // like q
  Tensor log_sum_exp;  // f32 [heads, n]: the natural logarithm of each softmax's denominator
  int64_t head_size = 0;
  float scale = 1;
  // Optional, i32 [1, s + 1], rising from 0 to n. It promises that the ranges are those of causal attention
  // within the segments between these offsets, which is all that vendors' libraries can do. The last segments
  // may be empty, and none is longer than `longest`. Like s, that bound stays the same from batch to batch.
  Tensor segments;
  int64_t longest = 0;
  float soft_cap = 0;     // as in ScaleBiasCap
  bool causal = true;     // if not, `segments` promises instead that each query sees its whole segment
  int64_t most_keys = 0;  // in one range, or 0 if that is not known; it only sizes the work
  int64_t window = 0;     // if not 0, `segments` promises that a query sees only its last so many keys

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return k.cols / head_size; }
  void describe(Signature& s, Access results = kWrite) {
    s.in("q", q, s.act);
    s.in("k", k, s.act);
    check_head_groups(s, q, "k", k, head_size);
    s.in("v", v, s.act, k);
    s.in("key_begin", key_begin, kI32, {1, q.rows});
    s.in("key_end", key_end, kI32, {1, q.rows});
    s.add(results, "out", out, s.act, q);
    s.add(results, "log_sum_exp", log_sum_exp, kF32, {heads(), q.rows});
    s.check_soft_cap(soft_cap);
    if (!segments) return;
    s.in("segments", segments, kI32, {1, segments.cols});
    if ((segments.cols - 1) * longest < q.rows)
      s.refuse("{} segments of at most {} cannot hold {} queries", {segments.cols - 1, longest, q.rows});
  }
  Cost cost(const ReadIntegers& read) const {
    return attention_cost(q, k, read(key_begin), read(key_end), 2);
  }
};

struct AttentionBackward {
  static constexpr OpInfo kInfo{"attention_backward", kHeavy};
  Attention forward;  // with its results
  Tensor grad_out;
  Tensor grad_q;
  Tensor grad_k;
  Tensor grad_v;

  void describe(Signature& s) {
    forward.describe(s, kRead);
    s.in("grad_out", grad_out, s.act, forward.q);
    s.out("grad_q", grad_q, s.act, forward.q);
    s.out("grad_k", grad_k, s.act, forward.k);
    s.out("grad_v", grad_v, s.act, forward.k);
  }
  // The products are the scores again, and four gradients.
  Cost cost(const ReadIntegers& read) const {
    return attention_cost(forward.q, forward.k, read(forward.key_begin), read(forward.key_end), 5);
  }
};

// Makes Attention's results those of a softmax with one more score in each head, its sink, which has no
// value. AttentionBackward then holds as it is, since it knows the softmax only by these two.
struct AddSinks {
  static constexpr OpInfo kInfo{"add_sinks", kLight};
  Tensor out;          // act [n, heads * head_size]
  Tensor log_sum_exp;  // f32 [heads, n]
  Tensor sinks;        // f32 [1, heads]

  int64_t head_size() const { return out.cols / sinks.cols; }
  void describe(Signature& s) {
    s.in("sinks", sinks, kF32, {1, sinks.cols});
    s.in_out("out", out, s.act, {out.rows, head_size() * sinks.cols});
    s.in_out("log_sum_exp", log_sum_exp, kF32, {sinks.cols, out.rows});
  }
};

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
  Tensor sinks;           // optional, as in AddSinks

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return keys.cols / head_size; }
  void describe(Signature& s) {
    s.in("q", q, s.act);
    s.in("keys", keys, s.act);
    check_head_groups(s, q, "keys", keys, head_size);
    s.in("values", values, s.act, keys);
    s.in("key_begin", key_begin, kI32, {1, q.rows});
    s.in("key_end", key_end, kI32, {1, q.rows});
    s.out("out", out, s.act, q);
    if (sinks) s.in("sinks", sinks, kF32, {1, heads()});
    s.check_soft_cap(soft_cap);
  }
  Cost cost(const ReadIntegers& read) const {
    return attention_cost(q, keys, read(key_begin), read(key_end), 2);
  }
};

}  // namespace temper::ops
