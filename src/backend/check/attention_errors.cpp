#include "backend/check/error_model.h"

// Attention, its backward pass, and attention over a cache.
namespace temper::tolerance {
namespace {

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
void add_weighted_value(const Link& link, double rounding, const HostMatrix& v, int64_t head_size,
                        HostMatrix& out) {
  const double weight = link.probability * (2 * link.error + rounding);
  for (int64_t i = 0; i < head_size; ++i)
    out(link.query, link.q_col + i) += weight * abs(v(link.key, link.kv_col + i));
}

}  // namespace

void add_errors(ErrorModel& m, const ops::Attention& op) {
  const HostMatrix& v = m.before.at("v");
  HostMatrix &out = m.errors.at("out"), &log_sum_exp = m.errors.at("log_sum_exp");
  for_each_link(m, op, m.before.at("k"), [&](const Link& link) {
    log_sum_exp(link.head, link.query) += link.probability * link.error;
    add_weighted_value(link, m.act_rounding, v, op.head_size, out);
  });
}

void add_errors(ErrorModel& m, const ops::CachedAttention& op) {
  const HostMatrix& values = m.before.at("values");
  HostMatrix& out = m.errors.at("out");
  for_each_link(m, op, m.before.at("keys"), [&](const Link& link) {
    add_weighted_value(link, m.act_rounding, values, op.head_size, out);
  });
}

void add_errors(ErrorModel& m, const ops::AttentionBackward& op) {
  const HostMatrix &q = m.before.at("q"), &k = m.before.at("k"), &v = m.before.at("v");
  const HostMatrix &out = m.before.at("out"), &grad_out = m.before.at("grad_out");
  HostMatrix &grad_q = m.errors.at("grad_q"), &grad_k = m.errors.at("grad_k"),
             &grad_v = m.errors.at("grad_v");
  const int64_t size = op.forward.head_size;
  // Vendors' libraries round each head's part of grad_k and grad_v before they add up a group.
  const double by_head =
      op.forward.segments && op.forward.heads() != op.forward.kv_heads() ? m.act_rounding : 0;
  for_each_link(m, op.forward, k, [&](const Link& link) {
    const Dot grad_p = dot(grad_out, link.query, link.q_col, v, link.key, link.kv_col, size);
    const Dot mean = dot(grad_out, link.query, link.q_col, out, link.query, link.q_col, size);
    const double of_probability = link.probability * (link.error + m.act_rounding);
    // The score's gradient, p (grad_p - mean), is rounded in its turn before it meets q and k.
    const double of_score =
        abs(op.forward.scale) * ((link.slope * (of_probability + link.probability * m.act_rounding) +
                                  link.probability * link.slope_error) *
                                     abs(grad_p.value - mean.value) +
                                 link.probability * sum_error(size) * (grad_p.magnitude + mean.magnitude));
    const double of_key =
        of_score + by_head * link.probability * abs(op.forward.scale * (grad_p.value - mean.value));
    const double of_value = of_probability + by_head * link.probability;
    for (int64_t i = 0; i < size; ++i) {
      grad_q(link.query, link.q_col + i) += of_score * abs(k(link.key, link.kv_col + i));
      grad_k(link.key, link.kv_col + i) += of_key * abs(q(link.query, link.q_col + i));
      grad_v(link.key, link.kv_col + i) += of_value * abs(grad_out(link.query, link.q_col + i));
    }
  });
}

}  // namespace temper::tolerance
