#include "backend/check/attention.h"

namespace temper::cases {
namespace {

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

void add_cases(CasesOf<ops::Attention>& cases) {
  cases.add_both_passes("head8_packed", AttentionCase{{1, 31, 33, 1, 70}, 8, 4, 8});
  cases.add_both_passes("head64_length1", AttentionCase{{1}, 2, 2, 64});
  cases.add_both_passes("head64_packed_long", AttentionCase{{33, 1, 1, 270, 31}, 3, 1, 64});
  cases.add_both_passes(
      "head64_window",
      AttentionCase{.segments = {170, 31}, .heads = 1, .kv_heads = 1, .head_size = 64, .window = 40});
  cases.add_both_passes(
      "head64_cached",
      AttentionCase{
          .segments = {33}, .heads = 2, .kv_heads = 1, .head_size = 64, .cached = 70, .unseen = 70});
  cases.add_both_passes(
      "head100_non_causal",
      AttentionCase{.segments = {70, 33}, .heads = 2, .kv_heads = 2, .head_size = 100, .causal = false});
  cases.add_both_passes(
      "head128_sharp",
      AttentionCase{.segments = {70}, .heads = 4, .kv_heads = 2, .head_size = 128, .sharpness = 150});
  cases.add_both_passes("head256", AttentionCase{{70, 31}, 2, 1, 256});
  cases.add_both_passes(
      "head64_window_capped",
      AttentionCase{
          .segments = {100, 31}, .heads = 2, .kv_heads = 1, .head_size = 64, .window = 40, .soft_cap = 3});
  cases.add_both_passes("head64_segments", SegmentsCase{{33, 1, 140, 70, 0, 0}, 4, 2, 64, 256});
  cases.add_both_passes("head128_segments", SegmentsCase{{131, 31, 0}, 2, 1, 128, 200});
  cases.add_both_passes(
      "head128_one_segment_non_causal",
      SegmentsCase{
          .segments = {140}, .heads = 2, .kv_heads = 2, .head_size = 128, .longest = 9000, .causal = false});
  cases.add("head64_one_query_on_cache",
            AttentionCase{
                .segments = {1}, .heads = 9, .kv_heads = 3, .head_size = 64, .cached = 300, .unseen = 33});
}

void add_attention_like(Cases& cases, const ops::Attention& op, bool backward) {
  const float cap = cap_like(op.soft_cap);
  cases.add(joined(op.head_size, cap), AttentionCase{.segments = {kRows, 1, 140},
                                                     .heads = 2,
                                                     .kv_heads = 1,
                                                     .head_size = op.head_size,
                                                     .backward = backward,
                                                     .soft_cap = cap});
  if (op.segments) {
    cases.add(joined(op.head_size, cap) + (op.causal ? "_segments" : "_segments_non_causal"),
              SegmentsCase{{kRows, 1, 140, 0}, 4, 2, op.head_size, 256, backward, cap, op.causal});
  }
}

// Libraries have other kernels where no heads are grouped, where all segments are full, and for a single long
// segment with no mask.
void add_attention_forms(Cases& cases, const ops::Attention& op, bool backward) {
  if (!op.segments) return;
  const int64_t kv_heads = op.heads() == op.kv_heads() ? 2 : 1;
  const auto add = [&](std::string_view kind, std::vector<int32_t> lengths, int64_t longest = 128) {
    cases.add(fmt::format("{}_{}_{}{}", op.head_size, kv_heads, kind, op.causal ? "" : "_non_causal"),
              SegmentsCase{std::move(lengths), 2, kv_heads, op.head_size, longest, backward, 0, op.causal});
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

}  // namespace

TEMPER_ATTENTION_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
