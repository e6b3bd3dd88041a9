#include "backend/check/generation_cases.h"

#include <limits>

namespace temper::cases {
namespace {

using FloatLimits = std::numeric_limits<float>;

// Even rows lose nothing when rounded to 8 bits, which leaves a backend no room for a wrong bit of a weight.
// Odd rows differ in size from one block of 32 to the next.
Tensor projected_input(CaseTensors& t, int64_t rows, int64_t in, float size) {
  return t.filled(t.act(), rows, in, [&](int64_t row, int64_t col) {
    if (row % 2 == 1) return t.random().symmetric(size * static_cast<float>(1 + col / 32 * 3 % 5) / 4);
    const int64_t code = col % 32 == 0 ? 127 - 254 * t.random().below(2) : t.random().below(255) - 127;
    return std::ldexp(size * static_cast<float>(code), -7 - static_cast<int>((row / 2 + col / 256) % 2));
  });
}

// What a row of Sample is to do. Counts are of tokens, and 0 turns a filter off.
struct Draw {
  float temperature = 1;
  int64_t top_k = 0, within_top_p = 0, above_min_p = 0;
  int64_t choice = -1;           // counted from the likeliest; -1 for the last that stays
  std::optional<float> uniform;  // instead
  float spoilt = 0;              // what one logit is made, unless 0
};

std::array<float, ops::kSampleSettings> settings_for(const Draw& draw, std::vector<float> logits) {
  std::array<float, ops::kSampleSettings> settings{draw.temperature, static_cast<float>(draw.top_k), 1, 0,
                                                   0.9F};
  if (draw.temperature == 0) return settings;
  std::ranges::sort(logits, std::greater());
  const auto weight = [&](int64_t i) { return std::exp(double{logits[i] - logits[0]} / draw.temperature); };
  int64_t kept = std::min(draw.top_k > 0 ? draw.top_k : INT64_MAX, int64_t{std::ssize(logits)});
  // The share of the kept tokens' weight that lies before a point in token i's. Past the middle, keeping one
  // token too many moves the choice.
  const auto share = [&](int64_t i) {
    double before = 0, total = 0;
    for (int64_t j = 0; j < kept; ++j) {
      total += weight(j);
      before += j < i ? weight(j) : 0;
    }
    return static_cast<float>((before + 0.7 * weight(i)) / total);
  };
  if (draw.within_top_p > 0) {
    settings[ops::kTopP] = share(draw.within_top_p - 1);
    kept = draw.within_top_p;
  }
  if (draw.above_min_p > 0) {
    int64_t above = draw.above_min_p;
    while (weight(above - 1) < 1.001 * weight(above)) ++above;
    settings[ops::kMinP] = static_cast<float>((weight(above - 1) + weight(above)) / 2);
    kept = std::min(kept, above);
  }
  settings[ops::kUniform] = draw.uniform.value_or(share(draw.choice < 0 ? kept - 1 : draw.choice));
  return settings;
}

}  // namespace

ops::Op ProjectCase::make(CaseTensors& t) const {
  // A power of two that leaves the results a few units in size, where gates bend and biases show.
  const float size = std::ldexp(8.0F, -static_cast<int>(std::log2(in) / 2));
  ops::Project op{.x = projected_input(t, rows, in, norm ? 1 : size),
                  .norm_weight = norm ? t.input(kF32, 1, in, size / 2) : Tensor(),
                  .epsilon = 0.05F,
                  .lora_scale = 0.5F,
                  .gate = gate};
  int64_t outs = 0, ranks = 0;
  for (size_t p = 0; p < weights.size(); ++p) {
    const auto [stored, out, rank] = weights[p];
    op.weights.at(p) = t.weight(stored, out, in);
    if (rank > 0) op.lora_b.at(p) = t.input(t.act(), out, rank);
    outs += out;
    ranks += rank;
  }
  if (ranks > 0) op.lora_down = t.input(t.act(), rows, ranks);
  if (bias) op.bias = t.input(kF32, 1, outs);
  if (addend) op.addend = t.input(t.act(), rows, outs, 4);
  op.out = t.output(f32 ? kF32 : t.act(), rows, gate ? outs / 2 : outs);
  return op;
}

ops::Op StoreKeysCase::make(CaseTensors& t) const {
  const int64_t width = heads * head_size, kv_width = kv_heads * head_size, capacity = rows + 9;
  Slicer qkv{t.input(t.act(), rows, round_up(width, kRowAlignment) + 2 * round_up(kv_width, kRowAlignment))};
  const auto norm_weight = [&] { return norm ? t.input(kF32, 1, head_size, 2) : Tensor(); };
  return ops::StoreKeys{.q = qkv.take(width),
                        .k = qkv.take(kv_width),
                        .v = qkv.take(kv_width),
                        .q_norm = norm_weight(),
                        .k_norm = norm_weight(),
                        .table = pairs > 0 ? rope_table(t, pairs) : Tensor(),
                        .positions = pairs > 0 ? t.indices(rows, kPositions) : Tensor(),
                        .slots = t.integers(distinct_indices(t, rows, capacity)),
                        .keys = t.input(t.act(), capacity, kv_width),
                        .values = t.input(t.act(), capacity, kv_width),
                        .head_size = head_size,
                        .epsilon = 0.05F};
}

ops::Op CachedAttentionCase::make(CaseTensors& t) const {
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

ops::Op LogitPenaltyCase::make(CaseTensors& t) const {
  return ops::LogitPenalty{
      t.input(kF32, 1, vocabulary, 10), t.integers(distinct_indices(t, count, vocabulary)),
      t.filled(kF32, 1, count, [&](int64_t, int64_t) { return 0.5F + t.random().uniform(); }),
      t.input(kF32, 1, count, 2)};
}

ops::Op SampleCase::make(CaseTensors& t) const {
  const int64_t most = likely * 3 / 4, half = likely / 2, few = likely / 4;
  const std::array<Draw, 16> draws{{
      {.temperature = 0.8F, .top_k = most, .within_top_p = half, .above_min_p = few},
      {.temperature = 0},
      {.temperature = 1.25F, .choice = most},
      {.spoilt = FloatLimits::quiet_NaN()},
      {.temperature = 0.7F, .top_k = 7},
      {.within_top_p = most},
      {.temperature = 2, .above_min_p = half},
      {.top_k = most, .within_top_p = few, .above_min_p = half},
      {.temperature = 0, .spoilt = FloatLimits::infinity()},
      {.top_k = 3, .spoilt = -FloatLimits::infinity()},
      {.top_k = vocabulary + 1, .choice = 5},
      {.top_k = most},
      {.within_top_p = 1, .uniform = 0.99F},
      {.top_k = 5, .uniform = 1 - 0x1p-24F},
      {.uniform = 0.0F},
      {.temperature = 1e-4F, .top_k = 9, .choice = 0},
  }};
  std::vector<float> logits, settings;
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<float> each(vocabulary);
    for (float& logit : each) logit = t.random().symmetric(4) - 9;
    const std::vector<int32_t> places = distinct_indices(t, likely, vocabulary);
    for (const int32_t place : places) each[place] = t.random().symmetric(0.7F);
    if (!tied) each[places[row % 2]] = 0.75F;  // the first or last token is the likeliest
    for (float& logit : each) logit = tied ? std::round(2 * logit) / 2 : logit + 120 * (row % 3 - 1);
    const Draw& draw = draws.at(row);
    for (const float setting : settings_for(draw, each)) settings.push_back(setting);
    if (draw.spoilt != 0) each[places[row % 3]] = draw.spoilt;
    logits.insert(logits.end(), each.begin(), each.end());
  }
  const auto matrix = [&](const std::vector<float>& values) {
    const int64_t cols = std::ssize(values) / rows;
    return t.filled(kF32, rows, cols, [&](int64_t row, int64_t col) { return values[row * cols + col]; });
  };
  return ops::Sample{matrix(logits), matrix(settings), t.integers(std::vector<int32_t>(rows, -7))};
}

}  // namespace temper::cases
