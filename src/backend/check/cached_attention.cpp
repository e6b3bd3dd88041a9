#include "backend/check/attention.h"

namespace temper::cases {
namespace {

// The sequences lie in the cache in no order, with NaN between them: what one holds must not reach another.
struct CachedAttentionCase {
  std::vector<int32_t> lengths;  // one for each query; a negative one is the start of the previous range
  int64_t heads, kv_heads, head_size;
  float soft_cap = 0;
  float sharpness = 6;  // as in AttentionCase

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
    return ops::CachedAttention{.q = t.input(t.act(), n, heads * head_size),
                                .keys = cache(1),
                                .values = cache(FloatLimits::max()),
                                .key_begin = t.integers(begin),
                                .key_end = t.integers(end),
                                .out = t.output(t.act(), n, heads * head_size),
                                .head_size = head_size,
                                .scale = sharpness / std::sqrt(static_cast<float>(head_size)),
                                .soft_cap = soft_cap};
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
}

void add_like(Cases& cases, const ops::CachedAttention& op) {
  const int64_t group = op.heads() / op.kv_heads();
  const float cap = cap_like(op.soft_cap);
  cases.add(joined(op.head_size, group, cap),
            CachedAttentionCase{{kRows, 600, 1}, 2 * group, 2, op.head_size, cap});
}

void add_errors(ErrorModel& m, const ops::CachedAttention& op) {
  const HostMatrix& values = m.before.at("values");
  HostMatrix& out = m.errors.at("out");
  for_each_link(m, op, m.before.at("keys"), [&](const Link& link) {
    add_weighted_value(link, m.act_rounding, values, op.head_size, out);
  });
}

}  // namespace

TEMPER_CACHED_ATTENTION_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
