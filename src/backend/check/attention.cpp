#include "backend/check/attention.h"

namespace temper::cases {
namespace {

void add_cases(CasesOf<ops::Attention>& cases) {
  const auto add_both = [&](std::string_view name, const AttentionCase& each) {
    cases.add_both_passes(name, each);
  };
  add_both("head8_packed", {{1, 31, 33, 1, 70}, 8, 4, 8});
  add_both("head64_length1", {{1}, 2, 2, 64});
  add_both("head64_packed_long", {{33, 1, 1, 270, 31}, 3, 1, 64});
  add_both("head64_window",
           {.segments = {170, 31}, .heads = 1, .kv_heads = 1, .head_size = 64, .window = 40});
  add_both("head64_cached",
           {.segments = {33}, .heads = 2, .kv_heads = 1, .head_size = 64, .cached = 70, .unseen = 70});
  add_both("head100_non_causal",
           {.segments = {70, 33}, .heads = 2, .kv_heads = 2, .head_size = 100, .causal = false});
  add_both("head128_sharp",
           {.segments = {70}, .heads = 10, .kv_heads = 2, .head_size = 128, .sharpness = 150});
  add_both("head256", {{70, 31}, 5, 1, 256});
  add_both("head512", {{35, 5}, 2, 1, 512});
  add_both("head64_window_capped",
           {.segments = {100, 31}, .heads = 2, .kv_heads = 1, .head_size = 64, .soft_cap = 3, .window = 40});
  add_both("head64_segments", {{33, 1, 140, 70, 0, 0}, 4, 2, 64, /*longest=*/256});
  add_both(
      "head256_segments_window",
      {.segments = {140, 31, 0}, .heads = 2, .kv_heads = 1, .head_size = 256, .longest = 256, .window = 40});
  add_both("head128_segments", {{131, 31, 0}, 2, 1, 128, /*longest=*/200});
  add_both(
      "head128_one_segment_non_causal",
      {.segments = {140}, .heads = 2, .kv_heads = 2, .head_size = 128, .longest = 9000, .causal = false});
  cases.add("head64_one_query_on_cache",
            AttentionCase{
                .segments = {1}, .heads = 9, .kv_heads = 3, .head_size = 64, .cached = 300, .unseen = 33});
}

// One that the cases' segments exceed.
int32_t window_like(const ops::Attention& op) { return op.window > 0 ? 40 : 0; }

void add_attention_like(Cases& cases, const ops::Attention& op, bool backward) {
  const float cap = cap_like(op.soft_cap);
  // However the keys' gradient splits five heads, some group has two.
  cases.add(joined(op.head_size, cap),
            AttentionCase{{kRows, 1, 140}, backward ? 5 : 2, 1, op.head_size, 0, backward, cap});
  if (op.segments) {
    cases.add(joined(op.head_size, cap, window_like(op)) + (op.causal ? "_segments" : "_segments_non_causal"),
              AttentionCase{
                  {kRows, 1, 140, 0}, 4, 2, op.head_size, 256, backward, cap, op.causal, window_like(op)});
  }
}

// Libraries have other kernels where no heads are grouped, where all segments are full, and for a single long
// segment with no mask.
void add_attention_forms(Cases& cases, const ops::Attention& op, bool backward) {
  if (!op.segments) return;
  const int64_t kv_heads = op.heads() == op.kv_heads() ? 2 : 1;
  const auto add = [&](std::string_view kind, std::vector<int32_t> lengths, int64_t longest = 128) {
    cases.add(fmt::format("{}_{}{}", joined(op.head_size, kv_heads, window_like(op)), kind,
                          op.causal ? "" : "_non_causal"),
              AttentionCase{std::move(lengths), 2, kv_heads, op.head_size, longest, backward, 0, op.causal,
                            window_like(op)});
  };
  if (!op.causal && op.segments.cols == 2) add("single", {140}, 2048);
  if (kv_heads == 2) add("ungrouped", {33, 70, 0});
  if (op.q.rows == (op.segments.cols - 1) * op.longest) add("full", {128, 128});
}

void add_like(Cases& cases, const ops::Attention& op) { add_attention_like(cases, op, false); }
void add_like(Cases& cases, const ops::AttentionBackward& op) { add_attention_like(cases, op.forward, true); }
void add_library_forms(Cases& cases, const ops::Attention& op) { add_attention_forms(cases, op, false); }
void add_library_forms(Cases& cases, const ops::AttentionBackward& op) {
  add_attention_forms(cases, op.forward, true);
}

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

void add_errors(ErrorModel& m, const ops::Attention& op) {
  const HostMatrix& v = m.before.at("v");
  HostMatrix &out = m.errors.at("out"), &log_sum_exp = m.errors.at("log_sum_exp");
  for_each_link(m, op, m.before.at("k"), [&](const Link& link) {
    log_sum_exp(link.head, link.query) += link.probability * link.error;
    add_weighted_value(link, m.act_rounding, v, op.head_size, out);
  });
}

void add_errors(ErrorModel& m, const ops::AttentionBackward& op) {
  const HostMatrix &q = m.before.at("q"), &k = m.before.at("k"), &v = m.before.at("v");
  const HostMatrix &out = m.before.at("out"), &grad_out = m.before.at("grad_out");
  HostMatrix &grad_q = m.errors.at("grad_q"), &grad_k = m.errors.at("grad_k"),
             &grad_v = m.errors.at("grad_v");
  const int64_t size = op.forward.head_size;
  // Each head's part of grad_k and grad_v may be rounded before a group is added up.
  const double by_head = op.forward.heads() != op.forward.kv_heads() ? m.act_rounding : 0;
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

struct SinksCase {
  int64_t rows, heads, head_size;

  ops::Op make(CaseTensors& t) const {
    return ops::AddSinks{t.input(rows, heads * head_size), t.input(kF32, heads, rows, 8),
                         t.input(kF32, 1, heads, 8)};
  }
};

void add_cases(CasesOf<ops::AddSinks>& cases) {
  cases.add("33x9x64", SinksCase{33, 9, 64});
  cases.add("3x3x22", SinksCase{3, 3, 22});
}

void add_like(Cases& cases, const ops::AddSinks& op) { cases.make<SinksCase>(kRows, 3, op.head_size()); }

// The exponents of a case are at most 16 in size.
void add_errors(ErrorModel& m, const ops::AddSinks& /*op*/) {
  m.add_relative("out", 4 * kFormulaError, m.wanted.at("out"));
  m.add("log_sum_exp", [](int64_t, int64_t) { return 4 * kFormulaError; });
}

// The sequences lie in the cache in no order, with NaN between them: what one holds must not reach another.
struct CachedAttentionCase {
  std::vector<int32_t> lengths;  // one for each query; a negative one is the start of the previous range
  int64_t heads, kv_heads, head_size;
  float soft_cap = 0;
  float sharpness = 6;  // as in AttentionCase
  bool sinks = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t n = std::ssize(lengths);
    std::vector<int32_t> begin(n), end(n);
    // Of each value. Those at the ends of a range are large enough to be missed among thousands.
    std::vector<float> bounds;
    for (const int32_t query : distinct_indices(t, n, n)) {
      if (lengths[query] < 0) continue;
      if (!bounds.empty()) bounds.insert(bounds.end(), 3, FloatLimits::quiet_NaN());
      begin[query] = static_cast<int32_t>(bounds.size());
      bounds.insert(bounds.end(), lengths[query], 1);
      bounds[begin[query]] = bounds.back() = static_cast<float>(lengths[query]);
    }
    for (int64_t query = 0; query < n; ++query) {
      if (lengths[query] < 0) begin[query] = begin[query - 1];
      end[query] = begin[query] + std::abs(lengths[query]);
    }
    const auto cache = [&](float most) {
      return t.filled(t.act(), std::ssize(bounds), kv_heads * head_size, [&](int64_t key, int64_t) {
        return t.random().symmetric(bounds[key] > most ? most : bounds[key]);
      });
    };
    return ops::CachedAttention{.q = t.input(n, heads * head_size),
                                .keys = cache(1),
                                .values = cache(FloatLimits::max()),
                                .key_begin = t.integers(begin),
                                .key_end = t.integers(end),
                                .out = t.output(n, heads * head_size),
                                .head_size = head_size,
                                .scale = sharpness / std::sqrt(static_cast<float>(head_size)),
                                .soft_cap = soft_cap,
                                .sinks = sinks ? t.input(kF32, 1, heads, 8) : Tensor()};
  }
};

void add_cases(CasesOf<ops::CachedAttention>& cases) {
  cases.add("head64_group3_long", CachedAttentionCase{{33, 2500, 1, 300, -299}, 6, 2, 64});
  cases.add("head64_group3_one_query", CachedAttentionCase{{1100}, 3, 1, 64});
  cases.add("head96_group1_sharp",
            CachedAttentionCase{
                .lengths = {1, 270, 33}, .heads = 3, .kv_heads = 3, .head_size = 96, .sharpness = 150});
  cases.add("head128_group7", CachedAttentionCase{{64, -63, -1, 1, 257, 33, 2, 128}, 7, 1, 128});
  cases.add("head256_group4_capped", CachedAttentionCase{{140, 1}, 4, 1, 256, /*soft_cap=*/3});
  cases.add(
      "head64_group3_sinks",
      CachedAttentionCase{.lengths = {300, 2}, .heads = 6, .kv_heads = 2, .head_size = 64, .sinks = true});
  cases.add("head512_group2", CachedAttentionCase{{70, 1}, 2, 1, 512});
}

void add_like(Cases& cases, const ops::CachedAttention& op) {
  const int64_t group = op.heads() / op.kv_heads();
  const float cap = cap_like(op.soft_cap);
  cases.add(
      joined(op.head_size, group, cap, op.sinks),
      CachedAttentionCase{{kRows, 600, 1}, 2 * group, 2, op.head_size, cap, 6, static_cast<bool>(op.sinks)});
}

void add_errors(ErrorModel& m, const ops::CachedAttention& op) {
  const HostMatrix& values = m.before.at("values");
  HostMatrix& out = m.errors.at("out");
  for_each_link(m, op, m.before.at("keys"), [&](const Link& link) {
    add_weighted_value(link, m.act_rounding, values, op.head_size, out);
  });
}

}  // namespace

TEMPER_ATTENTION_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
