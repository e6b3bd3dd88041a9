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

// One query's view of one key.
struct Link {
  int64_t head, query, key;
  int64_t q_col, kv_col;  // where the head starts
  double probability;
  double error;               // relative, of the probability in f32
  double slope, slope_error;  // of the cap
};

template <class AnyAttention, class Visit>
void for_each_link(const ErrorModel& m, const AnyAttention& op, const HostMatrix& k, Visit visit) {
  const HostMatrix& q = m.before.at("q");
  std::vector<Dot> scores;
  for (int64_t query = 0; query < q.rows; ++query) {
    const auto begin = static_cast<int64_t>(m.before.at("key_begin")(0, query));
    const auto end = static_cast<int64_t>(m.before.at("key_end")(0, query));
    for (int64_t head = 0; head < op.heads(); ++head) {
      const int64_t q_col = head * op.head_size;
      const int64_t kv_col = head / (op.heads() / op.kv_heads()) * op.head_size;
      scores.clear();
      double largest = -INFINITY, total = 0;
      for (int64_t key = begin; key < end; ++key) {
        const Dot product = dot(q, query, q_col, k, key, kv_col, op.head_size);
        scores.push_back({capped(op.scale * product.value, op.soft_cap), abs(op.scale) * product.magnitude});
        largest = std::max(largest, scores.back().value);
      }
      for (const Dot& score : scores) total += std::exp(score.value - largest);
      const double log_sum_exp = largest + std::log(total);
      for (int64_t key = begin; key < end; ++key) {
        const Dot& score = scores[key - begin];
        const double of_score = sum_error(op.head_size) * score.magnitude + cap_error(op.soft_cap);
        const double inverse_cap = op.soft_cap > 0 ? 1.0 / op.soft_cap : 0;
        visit(Link{head, query, key, q_col, kv_col, std::exp(score.value - log_sum_exp),
                   of_score + sum_error(end - begin) + 4 * kF32Step * abs(log_sum_exp),
                   1 - std::pow(score.value * inverse_cap, 2), 2 * of_score * inverse_cap});
      }
    }
  }
}

// Probabilities are rounded for the product with v. Both they and their denominator carry f32 errors.
inline void add_weighted_value(const Link& link, double rounding, const HostMatrix& v, int64_t head_size,
                               HostMatrix& out) {
  const double weight = link.probability * (2 * link.error + rounding);
  for (int64_t i = 0; i < head_size; ++i)
    out(link.query, link.q_col + i) += weight * abs(v(link.key, link.kv_col + i));
}

}  // namespace temper::cases
