#pragma once

#include "ops/heads.h"

#define TEMPER_ATTENTION_OPS(X) X(Attention) X(AttentionBackward)

namespace temper::ops {

// For Attention and CachedAttention.
template <class AnyAttention>
void check_ranges(const ShapeCheck& c, const AnyAttention& op) {
  c.want(op.key_begin, DType::kI32, 1, op.q.rows);
  c.want(op.key_end, DType::kI32, 1, op.q.rows);
  c.want(op.out, c.act, op.q);
  c.soft_cap(op.soft_cap);
}

// Of `products` matrix products over the pairs of a query and a key that it sees.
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

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return k.cols / head_size; }
  Operands operands(Access results = kWrite) {
    return {{"q", &q},
            {"k", &k},
            {"v", &v},
            {"key_begin", &key_begin},
            {"key_end", &key_end},
            {"out", &out, results},
            {"log_sum_exp", &log_sum_exp, results},
            {"segments", &segments}};
  }
  void check(const ShapeCheck& c) const {
    check_head_groups(c, q, k, head_size);
    c.want(v, c.act, k);
    check_ranges(c, *this);
    c.want(log_sum_exp, DType::kF32, heads(), q.rows);
    if (!segments) return;
    c.want(segments, DType::kI32, 1, segments.cols);
    if ((segments.cols - 1) * longest < q.rows) {
      c.refuse("{} segments of at most {} cannot hold {} queries", {segments.cols - 1, longest, q.rows});
    }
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

  Operands operands() {
    Operands all = forward.operands(kRead);
    all.insert(all.end(), {{"grad_out", &grad_out},
                           {"grad_q", &grad_q, kWrite},
                           {"grad_k", &grad_k, kWrite},
                           {"grad_v", &grad_v, kWrite}});
    return all;
  }
  void check(const ShapeCheck& c) const {
    forward.check(c);
    c.want(grad_out, c.act, forward.q);
    c.want(grad_q, c.act, forward.q);
    c.want(grad_k, c.act, forward.k);
    c.want(grad_v, c.act, forward.k);
  }
  // The products are the scores again, and four gradients.
  Cost cost(const ReadIntegers& read) const {
    return attention_cost(forward.q, forward.k, read(forward.key_begin), read(forward.key_end), 5);
  }
};

}  // namespace temper::ops
